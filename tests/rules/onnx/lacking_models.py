"""Models whose operators PyTorch's own exporter lacks, or gets wrong."""

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence as pack
from torch.nn.utils.rnn import pad_packed_sequence as unpack


class Windows(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.mix = nn.Conv2d(2, 3, 1), nn.Conv1d(18, 18, 1)

    def forward(self, x):
        y, patches = self.conv(x), functional.unfold(x, 3, padding=1, stride=2)
        return (
            *functional.adaptive_max_pool2d(x.round(), (3, 4), return_indices=True),
            functional.adaptive_max_pool2d(y[..., :4], (3, 2)),
            functional.adaptive_max_pool1d(y[:, 0], 5),
            functional.adaptive_avg_pool3d(y, (2, 4, 3)),
            functional.max_unpool2d(
                *functional.max_pool2d(y, 2, return_indices=True), 2, output_size=y.shape[2:]
            ),
            functional.fold(self.mix(patches), x.shape[2:], 3, padding=1, stride=2),
        )


class Masking(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(32))
        self.mix = nn.Conv1d(17, 17, 1)

    def forward(self, wave):
        spectrum = torch.stft(wave, 32, 8, window=self.window, return_complex=True)
        masked = spectrum * self.mix(spectrum.abs()).sigmoid()
        return (
            torch.istft(masked, 32, 8, window=self.window, length=160),
            torch.istft(masked, 32, 12, window=self.window, normalized=True),
        )


class Poses(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 9)

    def forward(self, x):
        small = 0.1 * self.fc(x).tanh().view(-1, 3, 3)
        # Its diagonal is 0, so an elimination has to swap rows.
        pose = (torch.eye(3).roll(1, 0) + small) * (1 - torch.eye(3))
        factor = torch.linalg.cholesky(pose @ pose.mT, upper=True)
        return (
            torch.linalg.inv(pose),
            torch.linalg.solve(pose, x[:, :3]),
            torch.linalg.solve_triangular(factor + small.tril(-1), small[0, :2], upper=True, left=False),
            *torch.linalg.slogdet(-pose),
            torch.linalg.det(pose),
        )


class Inverse(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return torch.linalg.inv(x * self.scale)


class Packing(nn.Module):
    def __init__(self, reads_data=False):
        super().__init__()
        self.lstm = nn.LSTM(4, 5, num_layers=2, batch_first=True, bidirectional=True)
        self.gru, self.reads_data = nn.GRU(10, 3, bias=False), reads_data

    def forward(self, x, lengths):
        packed, (hidden, cell) = self.lstm(pack(x, lengths.cpu(), batch_first=True, enforce_sorted=False))
        if self.reads_data:
            return packed.data.sum(0)
        more, last = self.gru(packed, cell[:1, :, :3])
        whole, _ = unpack(packed, batch_first=True, padding_value=-1.0, total_length=x.shape[1])
        return whole, unpack(more)[0], hidden, last
