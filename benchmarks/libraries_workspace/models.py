"""The models that are measured. `python models.py NAME SEED` saves seeded weights for one, as NAME.pt."""

import sys

import torch
import transformers
from torch import nn


class First(nn.Module):
    """A `transformers` model that gives only its first output: the logits, or the last hidden state."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        return (self.model(x) if mask is None else self.model(x, attention_mask=mask))[0]


def _classifier(family: str, **settings: object) -> nn.Module:
    config = getattr(transformers, f"{family}Config")(num_labels=1000, **settings)
    return First(getattr(transformers, f"{family}ForImageClassification")(config))


def resnet18() -> nn.Module:
    return _classifier("ResNet", layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])


def resnet50() -> nn.Module:
    return _classifier("ResNet")


def mobilenet() -> nn.Module:
    return _classifier("MobileNetV2", tf_padding=False)


def efficientnet() -> nn.Module:
    return _classifier("EfficientNet", width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280)


def convnext() -> nn.Module:
    return _classifier(
        "ConvNext", depths=[2, 2, 6, 2], hidden_sizes=[40, 80, 160, 320], layer_scale_init_value=1.0
    )


def convnext_tiny() -> nn.Module:
    return _classifier("ConvNext", layer_scale_init_value=1.0)


def vit() -> nn.Module:
    return _classifier("ViT", hidden_size=384, num_attention_heads=6, intermediate_size=1536)


def vit_base() -> nn.Module:
    return _classifier("ViT")


def minilm(config: transformers.BertConfig) -> nn.Module:
    return First(transformers.BertModel(config, add_pooling_layer=False))


def distilbert() -> nn.Module:
    return First(
        transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig(vocab_size=8000))
    )


def gpt2() -> nn.Module:
    config = transformers.GPT2Config(
        n_layer=4, vocab_size=8000, bos_token_id=0, eos_token_id=0, use_cache=False
    )
    return First(transformers.GPT2LMHeadModel(config))


def llama() -> nn.Module:
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 4, "vocab_size": 8000}
    config = transformers.LlamaConfig(num_attention_heads=9, num_key_value_heads=3, use_cache=False, **sizes)
    return First(transformers.LlamaForCausalLM(config))


def wav2vec() -> nn.Module:
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 4}
    return First(transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(conv_dim=[256] * 7, **sizes)))


def _unit(convolution: nn.Module, norm: nn.Module) -> nn.Module:
    return nn.Sequential(convolution, norm, nn.ReLU())


def _image_unit(inputs: int, outputs: int, size: int = 3, stride: int = 1, groups: int = 1) -> nn.Module:
    return _unit(nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups), nn.BatchNorm2d(outputs))


class Level(nn.Module):
    """One level of a U-Net. The levels go up by a transposed convolution and by interpolation, in turns."""

    def __init__(self, width: int, below: int) -> None:
        super().__init__()
        inner = Level(2 * width, below - 1) if below else _image_unit(2 * width, 2 * width)
        if below % 2:
            up = [nn.Upsample(scale_factor=2, mode="bilinear"), nn.Conv2d(2 * width, width, 1)]
        else:
            up = [nn.ConvTranspose2d(2 * width, width, 2, 2)]
        self.detour = nn.Sequential(nn.MaxPool2d(2), _image_unit(width, 2 * width), inner, *up)
        self.merge = _image_unit(2 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.merge(torch.cat([x, self.detour(x)], 1))


def unet() -> nn.Module:
    return nn.Sequential(_image_unit(3, 16), Level(16, 3), nn.Conv2d(16, 2, 1))


def volume() -> nn.Module:
    """A 3D network with group norms."""
    layers = [(1, 8, 1), (8, 16, 2), (16, 16, 1), (16, 32, 2), (32, 32, 1)]
    units = [_unit(nn.Conv3d(a, b, 3, stride, 1), nn.GroupNorm(4, b)) for a, b, stride in layers]
    return nn.Sequential(*units, nn.ConvTranspose3d(32, 8, 4, 2, 1), nn.ReLU(), nn.Conv3d(8, 1, 3, 1, 1))


def odd() -> nn.Module:
    """Channel counts that fill no vector, and grouped convolutions."""
    layers = [(3, 19, 3, 2), (19, 37, 3, 1), (37, 37, 5, 2, 37), (37, 58, 1, 1), (58, 58, 3, 1, 2)]
    layers += [
        (58, 116, 3, 2),
        (116, 116, 3, 1, 29),
        (116, 232, 1, 1),
        (232, 232, 3, 1, 29),
        (232, 101, 3, 1),
    ]
    return nn.Sequential(*(_image_unit(*layer) for layer in layers), nn.AdaptiveAvgPool2d(1))


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(80, 256, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(512, 256, batch_first=True)
        self.head = nn.Linear(256, 29)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.gru(self.lstm(x)[0])[0])


def recurrent() -> nn.Module:
    return Recurrent()


def seeded(name: str, seed: int) -> nn.Module:
    """Batch norms get the statistics of real activations. Otherwise MobileNetV2 gives about 1e-21."""
    torch.manual_seed(seed)
    model = globals()[name]()
    norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = None
        nn.init.uniform_(norm.weight, 0.5, 1)
        nn.init.uniform_(norm.bias, 0, 1)
    if norms:
        with torch.no_grad():
            model(torch.randn(2, 3, 224, 224))
    return model


if __name__ == "__main__":
    torch.save(seeded(sys.argv[1], int(sys.argv[2])).state_dict(), f"{sys.argv[1]}.pt")
