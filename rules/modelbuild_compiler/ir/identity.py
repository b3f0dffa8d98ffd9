"""The stored form of a kernel. Its digest is the id under which users keep their tuning records.

Every name and position here is part of that format, whatever the classes and their fields are called. To keep
the ids of existing kernels, give new behaviour a new form or a new operation, and change none of these.
"""

import hashlib
import json
from dataclasses import replace
from typing import Any

from modelbuild_compiler.ir import kernel as cores
from modelbuild_compiler.ir.formula import Term
from modelbuild_compiler.ir.kernel import Kernel
from modelbuild_compiler.ir.view import Buffer, SizeBuffer, View
from modelbuild_compiler.sizes import Operation, Size, Symbol

#: For each class, its stored name, and the attributes that are stored under it, in their stored order.
FORMS: dict[type, tuple[str, tuple[str, ...]]] = {
    Buffer: ("Buffer", ("number", "size", "dtype", "static")),
    SizeBuffer: ("SizeBuffer", ("number", "size", "dtype", "static", "symbol")),
    Symbol: ("Symbol", ("name", "min", "max", "typical", "multiple_of", "declared")),
    Operation: ("Operation", ("op", "left", "right")),
    Size: ("Size", ("terms",)),
    View: ("View", ("buffer", "shape", "strides", "offset")),
    Term: ("Term", ("op", "dtype", "args", "view", "value")),
    Kernel: ("Kernel", ("core", "inputs", "formula", "out", "schedule")),
    cores.Window: ("Window", ("size", "count", "kernel", "stride", "dilation", "before")),
    cores.Stage: ("Stage", ("gates", "updates")),
    cores.Pointwise: ("Pointwise", ()),
    cores.Assembly: ("Assembly", ("places",)),
    cores.Reduction: ("Reduction", ("combine", "body")),
    cores.Contraction: ("Contraction", ("batch", "windows", "depth")),
    cores.GroupedProduct: ("GroupedProduct", ("bits", "zero")),
    cores.Attention: ("Attention", ("scale", "softcap", "undefined")),
    cores.Stencil: ("Stencil", ("combine", "windows")),
    cores.Resampling: ("Resampling", ()),
    cores.Selection: ("Selection", ("largest",)),
    cores.Choice: ("Choice", ("truth",)),
    cores.Compaction: ("Compaction", ()),
    cores.Sorting: ("Sorting", ("largest",)),
    cores.Suppression: ("Suppression", ()),
    cores.Recurrence: ("Recurrence", ("stages",)),
    cores.WinogradInput: ("WinogradInput", ("tile", "windows")),
    cores.WinogradWeights: ("WinogradWeights", ()),
    cores.WinogradProduct: ("WinogradProduct", ()),
    cores.WinogradSlices: ("WinogradSlices", ()),
    cores.WinogradOutput: ("WinogradOutput", ("tile",)),
    cores.WinogradBands: ("WinogradBands", ("tile", "windows")),
    cores.WinogradRows: ("WinogradRows", ("tile", "window")),
    cores.WinogradAxis: ("WinogradAxis", ("tile", "product")),
    cores.WinogradPhases: ("WinogradPhases", ("tile",)),
    cores.StrassenInput: ("StrassenInput", ()),
    cores.StrassenProduct: ("StrassenProduct", ("product",)),
    cores.PairedInput: ("PairedInput", ()),
    cores.Chain: ("Chain", ("first", "second")),
}
#: The decisions that records and ids have under another name.
_STORED_DECISIONS = {"reduction_lanes": "lengthwise"}
_BY_NAME = {name: (kind, attributes) for kind, (name, attributes) in FORMS.items()}


def kernel_id(kernel: Kernel) -> str:
    """Depends on structure alone: shapes, layouts and arithmetic, and neither names nor weights."""
    schedule = tuple((stored_decision(name), value) for name, value in kernel.schedule)
    document = to_json(replace(kernel.anonymous(), schedule=schedule))
    return hashlib.sha256(json.dumps(document, separators=(", ", ": ")).encode()).hexdigest()


def kind_of(kernel: Kernel) -> str:
    """What a kernel is called in libraries, and in lists of schedules."""
    return FORMS[type(kernel.core)][0].lower()


def stored_decision(name: str) -> str:
    return _STORED_DECISIONS.get(name, name)


def to_json(value: Any) -> Any:
    if type(value) in FORMS:
        name, attributes = FORMS[type(value)]
        return {name: [to_json(getattr(value, attribute)) for attribute in attributes]}
    if isinstance(value, float):
        return {"float": value.hex()}
    return [to_json(item) for item in value] if isinstance(value, tuple) else value


def from_json(document: Any) -> Any:
    if not isinstance(document, dict):
        return tuple(map(from_json, document)) if isinstance(document, list) else document
    ((name, content),) = document.items()
    if name == "float":
        return float.fromhex(content)
    kind, attributes = _BY_NAME[name]
    return kind(**dict(zip(attributes, map(from_json, content), strict=True)))
