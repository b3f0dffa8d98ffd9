"""The `bundle` rule."""

from collections.abc import Sequence
from typing import Annotated, ClassVar

from pydantic import Field

from modelbuild.api import Dep, Input, Needs, Output, Planning, Provenance, Rule, Step
from modelbuild_rules.bundle.steps import BundleArguments


class Bundle(Rule):
    """Packs targets into a reproducible archive whose libraries run without Python, with its provenance."""

    rule: ClassVar[str] = "bundle"
    provides: ClassVar[str] = "bundle"

    targets: Annotated[list[Annotated[Dep, Needs()]], Field(min_length=1)]
    """The targets to ship. A `tvm_library` comes with TVM's runtime, a C interface and a self-test."""

    def steps(self, planning: Planning) -> Sequence[Step]:
        labels = sorted({target.label for target in self.targets})
        args = BundleArguments(name=planning.name, targets=labels).json()
        contents: dict[str, Input] = {label: Dep(label) for label in labels}
        contents |= {f"self-test of {label}": Dep(label, step="check") for label in labels}
        history: dict[str, Input] = {label: Provenance(label) for label in labels}
        return [
            Step(
                "archive",
                "modelbuild_rules.bundle.archive:pack",
                args=args,
                inputs=contents,
                tools=("apache-tvm", "apache-tvm-ffi", "ziglang", "zlib-ng"),
                code=("modelbuild.runtime",),
                env={"SOURCE_DATE_EPOCH": None},
                doctor="modelbuild_rules.shared.toolchain.doctor:link",
            ),
            Step(
                "provenance",
                "modelbuild_rules.bundle.provenance:attest",
                args=args,
                inputs={"archive": Output("archive"), **history},
                tools=("modelbuild",),
                env={"SOURCE_DATE_EPOCH": None},
                links=("archive",),
            ),
        ]
