"""Tells what a file is from its first bytes, and names the things that people mistake for a checkpoint."""

import re
from typing import Literal

from modelbuild_rules.shared.checkpoints.tensor import Unreadable

Signature = Literal["safetensors", "zip", "pickle", "onnx", "elf"]

_SIGNATURES: dict[Signature, bytes] = {
    "zip": rb"PK\x03\x04",
    "elf": rb"\x7fELF",
    # Its length comes first, and could look like anything below.
    "safetensors": rb'.{4}\0{4}\{|.{7}[^\n -~]\{"',
    "pickle": rb"\x80[\x02-\x05]",
    # A small ir_version, then the tag of a later field of ModelProto.
    "onnx": rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]",
}

_TEXT = rb"(\xef\xbb\xbf)?\s*"
_MISTAKES = {
    rb"\Z": "is empty. The download or the save was cut short; do it again.",
    _TEXT + rb"version https://git-lfs": (
        "is a git-LFS pointer, not the file that it points to. Run `git lfs install && git lfs pull`."
    ),
    _TEXT + rb"<(?i:!doctype|html|head|body|\?xml|!--)": (
        "is an HTML or XML page, probably the error or login page of a download. "
        "Download it again, from a direct link."
    ),
    rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|.{257}ustar": "is a compressed or tar file. Unpack it first.",
    rb"\x89HDF": "is an HDF5 file, as Keras writes. Convert the model to ONNX, and use the `onnx_file` rule.",
    rb"GGUF": "is a GGUF file. Use the PyTorch or safetensors checkpoint that it was made from.",
    rb".{1,8}\Z": "is truncated: only a few bytes are left. Download or save it again.",
}


def identify(data: memoryview) -> Signature:
    head = bytes(data[:1024])
    for signature, pattern in _SIGNATURES.items():
        if re.match(pattern, head, re.DOTALL):
            return signature
    for pattern, predicate in _MISTAKES.items():
        if re.match(pattern, head, re.DOTALL):
            raise Unreadable(predicate)
    raise Unreadable(f"is not a PyTorch, safetensors or ONNX file: it starts with {head[:40]!r}.")
