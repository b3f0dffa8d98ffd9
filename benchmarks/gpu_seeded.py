"""What both halves of `gpu.py` agree on: the weights and inputs that seeds give, and how they are stored."""

import json
import math
import zlib
from collections.abc import Mapping, Sequence

import numpy as np

INDEX, GRAPH, EXPECTED = "models.json", "model.onnx", "expected.npy"
#: Each model's title, and the shape and type of its input.
INPUTS = {
    "resnet18": ("ResNet-18", (1, 3, 224, 224), "float32"),
    "minilm": ("MiniLM, 128 tokens", (1, 128), "int64"),
    "llama": ("Llama, 64 tokens", (1, 64), "int64"),
    "volume": ("Conv3d and GroupNorm at 96x96x96", (1, 1, 96, 96, 96), "float32"),
}
_MOST_STORED = 50_000


def weight(name: str, shape: Sequence[int]) -> np.ndarray:
    """Exact in fp16, and sized to keep activations near 1. NumPy never changes what `RandomState` gives."""
    values = np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)
    if len(shape) > 1:
        return (values * math.sqrt(3 / math.prod(shape[1:]))).astype("float16")
    return (values / 4 + name.endswith(("weight", "running_var"))).astype("float16")


def given(model: str) -> np.ndarray:
    """A text ends in padding."""
    (_, shape, dtype), random = INPUTS[model], np.random.RandomState(0)
    if dtype == "int64":
        return random.randint(1, 8000, shape, dtype) * (np.arange(shape[1]) < shape[1] - 9)
    return random.standard_normal(shape).astype("float16").astype(dtype)


def sampled(output: np.ndarray) -> np.ndarray:
    """The part of an output that is stored."""
    return output.ravel()[:: output.size // _MOST_STORED | 1].astype("float32")


def layout(parameters: Sequence[Mapping]) -> tuple[bytes, dict[str, tuple[int, int]]]:
    """The start of a safetensors file of a manifest's parameters, and where in the file each lies."""
    entries, end = {}, 0
    for tensor in sorted(parameters, key=lambda tensor: tensor["dtype"], reverse=True):
        size = np.dtype(tensor["dtype"]).itemsize
        start, end = end, end + size * math.prod(tensor["shape"])
        entries[tensor["name"]] = {
            "dtype": f"F{8 * size}",
            "shape": tensor["shape"],
            "data_offsets": [start, end],
        }
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    places = {name: entry["data_offsets"] for name, entry in entries.items()}
    return header, {name: (len(header) + start, end - start) for name, (start, end) in places.items()}


def torch_model(name: str):
    import torch
    from gpu_models import MODELS

    model = MODELS[name]().eval()
    stored = {key: value for key, value in model.state_dict().items() if value.is_floating_point()}
    model.load_state_dict(
        {key: torch.from_numpy(weight(key, v.shape)) for key, v in stored.items()}, strict=False
    )
    return model
