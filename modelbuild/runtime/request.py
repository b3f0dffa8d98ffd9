"""What `generate` and `stream` are given, checked and laid out as a library's C takes it."""

import ctypes
import math
import numbers
import secrets
from collections.abc import Iterable, Mapping
from ctypes import c_float, c_int32, c_size_t, c_uint64, c_void_p
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from modelbuild.runtime.manifest import Manifest
from modelbuild.runtime.signature import ModelError, refuse_unknown, sizes_of


class Request(ctypes.Structure):
    _fields_ = (
        ("tokens", c_void_p),
        ("num_tokens", c_size_t),
        ("source", c_void_p),
        ("source_length", c_size_t),
        ("max_new_tokens", c_size_t),
        ("temperature", c_float),
        ("top_p", c_float),
        ("top_k", c_int32),
        ("seed", c_uint64),
        ("stop_tokens", c_void_p),
        ("num_stop_tokens", c_size_t),
        ("reserved", c_void_p * 4),
    )


def request_for(
    manifest: Manifest,
    inputs: Mapping[str, ArrayLike],
    max_new_tokens: int | None,
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
    seed: int | None,
    stop_tokens: Iterable[int] | None,
) -> Request:
    if not manifest.context:
        raise ModelError('this library does not generate. Export its model with task = "generate".')
    (*sources, prompt), vocabulary = manifest.inputs, manifest.outputs[0].shape[-1]
    inputs = dict(inputs)
    # A tokenizer gives one, and for a single sequence it says nothing.
    if not np.all(inputs.pop("attention_mask", 1)):
        raise ModelError("attention_mask hides tokens, but a library takes one sequence with no padding")
    refuse_unknown(inputs, [tensor.name for tensor in manifest.inputs], "input")
    if manifest.inputs[0].name not in inputs:
        raise ModelError(f"no value was given for the input '{manifest.inputs[0].name}'")

    if temperature is None:
        temperature = 0 if top_k is None and top_p is None else 1
    if top_p == 0:
        top_k = 1
    request = Request(
        max_new_tokens=_number("max_new_tokens", max_new_tokens or 0, numbers.Integral, 2**31 - 1),
        temperature=_number("temperature", temperature, numbers.Real, 1e6),
        top_p=_number("top_p", top_p or 0, numbers.Real, 1),
        top_k=_number("top_k", top_k or 0, numbers.Integral, 2**31 - 1),
        seed=secrets.randbits(64) if seed is None else _number("seed", seed, numbers.Integral, 2**64 - 1),
    )
    request.arrays = held = list[np.ndarray]()
    if prompt.name in inputs:
        held.append(tokens := _tokens(prompt.name, inputs[prompt.name], vocabulary))
        request.tokens, request.num_tokens = tokens.ctypes.data, tokens.size
        if tokens.size + (max_new_tokens or 1) > manifest.context:
            raise ModelError(
                f"the context is full: {tokens.size} tokens of prompt and {max_new_tokens or 1} new ones "
                f"exceed its {manifest.context}. Ask for fewer, or build with a greater `context` in `dims`."
            )
    for tensor in sources:
        given = inputs[tensor.name]
        source = tensor.accept(_tokens(tensor.name, given, math.inf) if tensor.dims else given, "input")
        sizes_of([dim for dim in manifest.dims if dim.name in tensor.dims], [tensor], [source])
        held.append(source)
        request.source, request.source_length = source.ctypes.data, source.shape[-1]
    if stop_tokens is not None:
        stops = [stop_tokens] if isinstance(stop_tokens, numbers.Integral) else list(stop_tokens)
        # With no elements it would have no address, and NULL stands for the model's own.
        held.append(_tokens("stop_tokens", [*stops, 0], vocabulary))
        request.stop_tokens, request.num_stop_tokens = held[-1].ctypes.data, len(stops)
    return request


def _number(name: str, value: Any, kind: type, most: float) -> Any:
    number: Any = value
    if not isinstance(value, kind) or not 0 <= number <= most:
        whole = "whole " * (kind is numbers.Integral)
        raise ModelError(f"{name} must be a {whole}number from 0 to {most:,}, but is {value!r}")
    return number


def _tokens(name: str, value: ArrayLike, vocabulary: float) -> np.ndarray:
    array = np.asarray(value)
    if not array.size or array.dtype.kind not in "iu" or array.shape not in ((array.size,), (1, array.size)):
        raise ModelError(
            f"'{name}' must be one sequence of at least one token, but is {array.dtype}{list(array.shape)}"
        )
    if (outside := array[(array < 0) | (array >= vocabulary)]).size:
        raise ModelError(f"'{name}' holds the token {outside[0]}, which is outside the vocabulary")
    return np.ascontiguousarray(array.reshape(1, -1), np.int64)
