"""The models of `gpu.py`, in plain PyTorch, so that a machine without `transformers` can time them too."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def _normed(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first, self.second = _normed(inputs, outputs, 3, stride), _normed(outputs, outputs, 3, 1)
        self.shortcut = _normed(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()


def resnet18() -> nn.Module:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = _normed(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    return nn.Sequential(*stem, *map(Residual, widths, widths[1:]), *head)


def _heads(x: Tensor, size: int) -> Tensor:
    return x.unflatten(2, (-1, size)).transpose(1, 2)


class EncoderLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.feed = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: Tensor, shown: Tensor) -> Tensor:
        operands = (_heads(layer(x), 32) for layer in (self.query, self.key, self.value))
        attended = functional.scaled_dot_product_attention(*operands, attn_mask=shown)
        x = self.first_norm(x + self.out(attended.transpose(1, 2).flatten(2)))
        return self.second_norm(x + self.feed(x))


class MiniLM(nn.Module):
    """The shapes of all-MiniLM-L6-v2. Token 0 is padding."""

    def __init__(self, width: int = 384) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(30522, width), nn.Embedding(512, width)
        self.norm, self.layers = nn.LayerNorm(width), nn.ModuleList(EncoderLayer(width) for _ in range(6))

    def forward(self, ids: Tensor) -> Tensor:
        x, shown = self.norm(self.words(ids) + self.positions.weight[: ids.shape[1]]), ids[:, None, None] > 0
        for layer in self.layers:
            x = layer(x, shown)
        return x


class RootMeanSquare(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return self.weight * (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt()).to(x.dtype)


class DecoderLayer(nn.Module):
    """Three heads of queries share each head of keys and values."""

    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        sizes = [(width, width), (width, width // 3), (width, width // 3), (width, width)]
        self.query, self.key, self.value, self.out = (nn.Linear(*pair, bias=False) for pair in sizes)
        sizes = [(width, inner), (width, inner), (inner, width)]
        self.gate, self.up, self.down = (nn.Linear(*pair, bias=False) for pair in sizes)
        self.first_norm, self.second_norm = RootMeanSquare(width), RootMeanSquare(width)

    def forward(self, x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
        normed = self.first_norm(x)
        queries, keys, values = (_heads(layer(normed), 64) for layer in (self.query, self.key, self.value))
        queries, keys = (
            each * cosines + torch.cat([-each[..., 32:], each[..., :32]], -1) * sines
            for each in (queries, keys)
        )
        keys, values = (each[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2) for each in (keys, values))
        attended = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        normed = self.second_norm(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    """Four layers with the shapes of SmolLM2-135M, which read a prompt of 64 tokens."""

    def __init__(self, width: int = 576, vocabulary: int = 8000) -> None:
        super().__init__()
        self.words, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary, bias=False)
        self.norm, self.layers = (
            RootMeanSquare(width),
            nn.ModuleList(DecoderLayer(width, 1536) for _ in range(4)),
        )
        angles = torch.outer(torch.arange(64.0), 10000 ** -torch.arange(0, 1, 1 / 32)).repeat(1, 2)
        self.register_buffer("cosines", angles.cos(), persistent=False)
        self.register_buffer("sines", angles.sin(), persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.words(ids)
        for layer in self.layers:
            x = layer(x, self.cosines, self.sines)
        return self.head(self.norm(x))


def volume() -> nn.Module:
    return nn.Sequential(nn.Conv3d(1, 1, 3, padding=1), nn.ReLU(), nn.GroupNorm(1, 1), nn.Sigmoid())


MODELS = {"resnet18": resnet18, "minilm": MiniLM, "llama": Llama, "volume": volume}
