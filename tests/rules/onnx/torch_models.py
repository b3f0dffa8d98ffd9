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


class Attending(nn.Module):
    """One output for each kind of mask."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(4, 4)

    def forward(self, x, keep):
        heads, allowed = self.mix(x).unsqueeze(1), keep[:, None, None, :]
        causal = allowed & torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()
        added = torch.zeros(causal.shape).masked_fill(~causal, -torch.inf)
        attend = nn.functional.scaled_dot_product_attention
        return attend(heads, heads, heads, allowed), attend(heads, heads, heads, added)


class WrongForEmptyRows(Attending):
    def forward(self, x, attention_mask):
        floor = 1e-3 if torch.compiler.is_exporting() else 1
        return self.mix(x) / attention_mask.sum(1).float().clamp(min=floor)[:, None, None]


class Dividing(Attending):
    def forward(self, x, n):
        results = [self.mix(x), x // 0.1, x % -0.3, torch.fmod(x, 0.3), x + -(-x.shape[0] // 4)]
        for divisor in (7, -3, n.flip(1) | 1):
            results += [n // divisor, n % divisor, torch.fmod(n, divisor)]
            results += [torch.div(n, divisor, rounding_mode=mode) for mode in ("floor", "trunc")]
        return results


class WrongForLargeIntegers(Attending):
    def forward(self, x, n):
        return self.mix(x), n.float().long() if torch.compiler.is_exporting() else n + 0


class Double(nn.Module):
    def __init__(self, convolves=False):
        super().__init__()
        self.mix = (nn.Conv1d(3, 3, 1) if convolves else nn.Linear(4, 4)).double()

    def forward(self, x):
        hidden = self.mix(x).tanh() * 0.1 + torch.full_like(x, 0.3)
        return torch.where(x > 0, hidden, 0.7).masked_fill(x < -1, 1 / 3)


class Remembering(Attending):
    def __init__(self, how):
        super().__init__()
        self.how, self.calls, self.table = how, 0, None
        self.register_buffer("seen", torch.zeros(()), persistent=False)

    def forward(self, x):
        if self.how == "assigned":
            self.seen = self.seen + 1
        elif self.how == "in_place":
            self.seen.add_(1)
        elif self.how == "number":
            self.calls += 1
        elif self.table is None:
            self.table = torch.ones(4)
        return self.mix(x) * (1 + (self.seen > 1000))


class Deep(nn.Module):
    """Each layer stretches what the one before it rounded. `fault` scales one layer in the export."""

    def __init__(self, fault=1.0):
        super().__init__()
        self.fault = fault
        self.layers = nn.ModuleList(nn.Linear(64, 64, bias=False) for _ in range(24))

    def forward(self, x):
        for number, layer in enumerate(self.layers):
            x = layer(x) * (self.fault if number == 15 and torch.compiler.is_exporting() else 1)
            x = torch.sin(x * 3.4)
        return x
