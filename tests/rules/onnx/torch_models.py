"""The user's code in the export tests, which copy this file into their workspaces."""

import torch
from torch import nn


class Small(nn.Module):
    def __init__(self, width=4, gain=1.0):
        super().__init__()
        self.conv = nn.Conv2d(1, width, 3, bias=False)
        self.norm = nn.BatchNorm2d(width)
        self.drop = nn.Dropout(0.5)
        self.head = nn.Linear(width, 3)
        self.register_buffer("gain", torch.tensor([gain]), persistent=False)

    def forward(self, x):
        return self.head(self.drop(self.norm(self.conv(x)).relu().mean((2, 3)))) * self.gain


class Misexported(Small):
    """Computes something else while it is traced."""

    def forward(self, x):
        hidden = self.norm(self.conv(x))
        hidden = hidden.sigmoid() if torch.compiler.is_exporting() else hidden.relu()
        return self.head(hidden.mean((2, 3))) * self.gain


class Branching(Small):
    def forward(self, x):
        return self.conv(x) if x.sum() > 0 else -self.conv(x)


class BranchOnSize(Small):
    def forward(self, x):
        return super().forward(x) * (2 if x.shape[2] > 70 else 1)


class BranchOnParity(Small):
    def forward(self, x):
        return super().forward(nn.functional.pad(x, (0, 0, 0, 1)) if x.shape[2] % 2 else x)


class Squeezing(Small):
    def forward(self, x):
        return self.head(nn.functional.adaptive_avg_pool2d(self.conv(x), 1).squeeze())


class AlwaysDropping(Small):
    def forward(self, x):
        return nn.functional.dropout(self.conv(x))


class NotANumber(Small):
    def forward(self, x):
        return super().forward(x.log())


class Holder(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name = name
        self.add_module(name, Small())

    def forward(self, x):
        return getattr(self, self.name)(x)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(4, 4)

    def forward(self, left, right):
        return self.mix(left) - right, {"total": (left + 2 * right).sum(1)}


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 8)
        self.head = nn.Linear(8, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.embed(ids))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1)

    def forward(self, x, padding_mask):
        return self.layers(x, src_key_padding_mask=padding_mask)


def chain():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
