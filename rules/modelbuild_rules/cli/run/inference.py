"""Runs a built target on a user's arrays, for `modelbuild run`."""

import sys
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from modelbuild.api import ActionError, MachineError, UsageError, suggest
from modelbuild.runtime.api import is_library, read_manifest
from modelbuild_rules.shared.checks import ragged
from modelbuild_rules.shared.checks.reference import Reference
from modelbuild_rules.shared.checks.samples import LABELS, Feed, dataset_samples
from modelbuild_rules.shared.checks.signature import InputSpec, Signature, signature_of
from modelbuild_rules.shared.graphs.files import MODEL, OnnxModel
from modelbuild_rules.tvm_library.execution import NATIVE, runner_for


def read_arrays(path: Path) -> Feed:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return ragged.from_members({name: np.asarray(archive[name]) for name in archive})
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UsageError(
            f"{path} is not an .npz file of numeric arrays ({error}). "
            "Save one with numpy.savez(path, NAME=array)."
        ) from None


def write_arrays(path: Path, arrays: Feed) -> None:
    """Unlike `numpy.savez`, it keeps the path as given and takes any name, even `file`."""
    try:
        with zipfile.ZipFile(path, "w") as archive:
            for name, array in ragged.to_members(arrays).items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


@dataclass(frozen=True)
class OpenModel:
    label: str
    signature: Signature
    run: Callable[[Sequence[Feed]], list[Feed]]

    def on_arrays(self, arrays: Feed, source: str) -> Feed:
        """One inference if the arrays fit the inputs; otherwise their first axis counts samples."""
        inputs, label = self.signature.inputs, self.label
        names = [spec.name for spec in inputs]
        for name in arrays.keys() - {*names, LABELS, *(f"arr_{index}" for index in range(len(names)))}:
            hint = suggest(name, names)
            raise UsageError(f"{source} holds '{name}', which is not an input of {label}. {hint}")
        misfit = None
        if all(spec.name in arrays and _fits(arrays[spec.name], spec) for spec in inputs):
            feed = {spec.name: arrays[spec.name].astype(spec.dtype) for spec in inputs}
            if not (misfit := self.signature.misfit(feed)):
                return self.run([feed])[0]
        try:
            self._refuse_uncounted(arrays, source)
            return self.on_samples(arrays, source)
        except UsageError:
            if misfit:
                raise UsageError(f"{source} has {misfit}") from None
            raise

    def on_samples(self, arrays: Feed, source: str) -> Feed:
        try:
            samples = dataset_samples(arrays, self.signature, source)
        except ActionError as error:
            raise UsageError(str(error)) from None
        results = self.run(samples.feeds)
        return {name: ragged.gathered(samples.unpadded(results, name)) for name in results[0]}

    def _refuse_uncounted(self, arrays: Feed, source: str) -> None:
        label = self.label
        if empty := [name for name, array in arrays.items() if not array.ndim or not len(array)]:
            raise UsageError(
                f"{source} does not fit the inputs of {label}, and '{empty[0]}' holds no samples"
            )
        if len({len(array) for name, array in arrays.items() if name != LABELS}) > 1:
            inputs = ", ".join(f"'{spec.name}' {spec}" for spec in self.signature.inputs)
            raise UsageError(
                f"the arrays in {source} hold different numbers of samples. {label} takes {inputs}."
            )


def open_model(label: str, folder: Path, board: str | None) -> OpenModel:
    if (folder / MODEL).is_file():
        model = OnnxModel.read(folder)
        return OpenModel(label, signature_of(model.proto), Reference(model).run)
    if not is_library(folder):
        raise UsageError(f"{label} is neither a library nor an ONNX model")
    manifest = read_manifest(folder)
    try:
        runner = runner_for(manifest.device, board)
    except MachineError as lack:
        raise MachineError(f"{label} cannot run here: {lack}") from None
    if runner is not NATIVE:
        print(f"running {label} for {manifest.device.name}: {runner.name}", file=sys.stderr)
    inputs = tuple(InputSpec(tensor.name, np.dtype(tensor.dtype), tensor.axes) for tensor in manifest.inputs)
    sizes, ranges = {d.name: (d.typical,) for d in manifest.dims}, {d.name: d.sizes for d in manifest.dims}
    return OpenModel(label, Signature(inputs, sizes, ranges), partial(runner.run, folder))


def _fits(array: np.ndarray, spec: InputSpec) -> bool:
    """NumPy's defaults are 64 bits wide, so floats may be narrowed, and integers that survive it."""
    if array.ndim != len(spec.shape) or array.dtype.kind not in "biuf":
        return False
    if any(isinstance(dim, int) and dim != size for dim, size in zip(spec.shape, array.shape, strict=True)):
        return False
    if "f" in (array.dtype.kind, spec.dtype.kind):
        return array.dtype.kind == spec.dtype.kind
    return np.array_equal(array, array.astype(spec.dtype))
