"""The step of `weights`: select, name, merge, convert, write, and read back."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from modelbuild.api import ActionError, Context, MachineError
from modelbuild_rules.shared.checkpoints import safetensors_file
from modelbuild_rules.shared.checkpoints.adapters import ADAPTER_FILES, adapter_tensors
from modelbuild_rules.shared.checkpoints.reader import read_checkpoint
from modelbuild_rules.shared.checkpoints.tensor import DTYPES_BY_NAME, Index, StoredTensor, Unreadable
from modelbuild_rules.weights import adapter, keys, selection
from modelbuild_rules.weights.lora_config import read_config
from modelbuild_rules.weights.steps import WeightsArguments, WeightsResults


def run(context: Context) -> None:
    args = WeightsArguments.of(context)
    contents = read_checkpoint(context.input("checkpoint"))
    if contents.passed_over:
        context.warn(
            f"the folder holds several checkpoints. {contents.name} is read, as `transformers` would, and "
            f"not {', '.join(contents.passed_over)}. Remove what is out of date, or name one file as `path`."
        )
    selected, tensors = selection.select(contents.tree, args.select)
    tensors = keys.unwrap(tensors)
    for number, module in enumerate(args.parts or ()):
        part = selection.select(read_checkpoint(context.input(f"parts.{number}")).tree, None)[1]
        part = keys.rename(keys.unwrap(part), {"": module})
        if shared := tensors.keys() & part.keys():
            raise ActionError(f"keys collide: '{min(shared)}' is in the part '{module}', and outside it too.")
        tensors |= part
    dropped = keys.matching(args.drop, tensors, "drop")
    may_be_infinite = keys.matching(args.allow_infinite, tensors, "allow_infinite")
    tensors = {name: tensor for name, tensor in tensors.items() if name not in dropped}
    if not tensors:
        raise ActionError("`drop` leaves no tensor.")
    adapter.judge_drop(dropped, tensors, context.has_input("adapter"), context.warn)
    if dequantized := [name for name, tensor in tensors.items() if tensor.dequantized]:
        context.warn(
            f"{contents.name} is from a quantized model. {len(dequantized)} of its tensors, such as "
            f"'{dequantized[0]}', were dequantized and keep their rounding error. "
            "Prefer the float checkpoint, and the `quantize` rule."
        )

    # Before the values are read: many views of one storage can make a small file a huge one.
    _require_space(sum(_converted(*item, args.dtype).nbytes for item in tensors.items()), context.out)
    _require_finite(contents.name, tensors, may_be_infinite)

    tensors, merged = keys.rename(tensors, args.rename), None
    if context.has_input("adapter") or args.adapter_config is not None:
        tensors, merged = _with_adapter(context, args, tensors)
    converted = {name: _converted(name, tensor, args.dtype) for name, tensor in tensors.items()}
    output = context.out / "weights.safetensors"
    safetensors_file.write(converted, output)
    _compare(converted, output)

    WeightsResults(
        tensors=len(converted),
        parameters=sum(tensor.size for tensor in converted.values()),
        bytes=output.stat().st_size,
        selected=None if selected == selection.TOP else selected,
        merged=merged,
    ).report(context)


def _with_adapter(
    context: Context, args: WeightsArguments, tensors: adapter.Tensors
) -> tuple[adapter.Tensors, int]:
    """The merged tensors, and how many layers were adapted."""
    is_separate = context.has_input("adapter")
    path = context.input("adapter" if is_separate else "checkpoint")
    config = read_config(path if path.is_dir() else None, args.adapter_config or {})
    if is_separate:
        if own := adapter_tensors(tensors):
            raise ActionError(
                f"`checkpoint` holds an adapter of its own, with such tensors as '{own[0]}'. Name the base "
                "model there, or merge its own with `adapter_config` in place of `adapter`."
            )
        contents = read_checkpoint(next((path / n for n in ADAPTER_FILES if (path / n).is_file()), path))
        base, parts = tensors, keys.unwrap(selection.select(contents.tree, None)[1])
        _require_space(sum(tensor.nbytes for tensor in parts.values()), context.out)
        _require_finite(contents.name, parts, set())
    else:
        base, parts = {}, tensors
    parsed = adapter.parse(parts)
    merged = adapter.merge(base, parsed, config, context.warn)
    given = {*base.values(), *parts.values()}
    _require_finite("the merged model", {name: t for name, t in merged.items() if t not in given}, set())
    return merged, len(parsed.layers)


def _converted(name: str, tensor: StoredTensor, dtype: str | None) -> StoredTensor:
    if dtype is None or not tensor.is_float or tensor.dtype.name == dtype:
        return tensor

    def read(index: Index) -> np.ndarray:
        source = tensor.read(index)
        with np.errstate(over="ignore"):
            result = source.astype(DTYPES_BY_NAME[dtype])
        if (lost := np.isinf(result)).any() and (lost := lost & np.isfinite(source)).any():
            raise ActionError(
                f"'{name}' holds {float(source[lost][0]):g}, which overflows {dtype} to infinity. "
                "Choose a wider `dtype`."
            )
        return result

    return replace(tensor, dtype=DTYPES_BY_NAME[dtype], read=read)


def _require_space(needed: int, folder: Path) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise MachineError(
            f"the weights need {needed:,} bytes, and the cache's disk has {free:,} free. "
            "Run `modelbuild cache gc`, or choose another disk with --cache-dir."
        )


def _require_finite(checkpoint: str, tensors: Mapping[str, StoredTensor], may_be_infinite: set[str]) -> None:
    """This is the first pass over the values, so it is also where damage to them shows."""
    faults = []
    for name, tensor in tensors.items():
        nans = infinities = 0
        try:
            for block in tensor.blocks():
                if not np.isfinite(block).all():
                    nans += int(np.isnan(block).sum())
                    infinities += 0 if name in may_be_infinite else int(np.isinf(block).sum())
        except Unreadable as error:
            raise ActionError(f"'{name}' in {checkpoint} {error}") from None
        if nans or infinities:
            faults.append(f"  {name}: {nans:,} NaN and {infinities:,} infinite, of {tensor.size:,} values")
    if faults:
        more = [f"  and {len(faults) - 10} more"] if len(faults) > 10 else []
        advice = (
            "If training diverged, use an earlier checkpoint. "
            "List a mask that is meant to hold infinities in `allow_infinite`."
        )
        raise ActionError("\n".join([f"{checkpoint} has non-finite weights:", *faults[:10], *more, advice]))


def _compare(tensors: Mapping[str, StoredTensor], output: Path) -> None:
    """Loads the output as a later step would, and insists on every bit."""
    written = read_checkpoint(output).tree.flat()
    for name in sorted(tensors.keys() | written.keys()):
        if not _equal(tensors.get(name), written.get(name)):
            raise ActionError(f"'{name}' in {output.name} differs from the checkpoint when it is read back.")


def _equal(first: StoredTensor | None, second: StoredTensor | None) -> bool:
    if not first or not second or (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    pairs = zip(first.blocks(), second.blocks(), strict=True)
    return all(np.array_equal(a.view(np.uint8), b.view(np.uint8)) for a, b in pairs)
