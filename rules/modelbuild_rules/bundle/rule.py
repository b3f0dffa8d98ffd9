"""The `bundle` rule."""

import keyword
import re
import sys
from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import Field, field_validator

from modelbuild.api import BadAttribute, Dep, Input, Needs, Output, Planning, Provenance, Rule, Step
from modelbuild_rules.bundle.steps import BundleArguments, package_name

_NUMBER = "(0|[1-9][0-9]*)"
#: PEP 440's normal form, which is what a wheel's name must hold.
_VERSION = re.compile(
    rf"{_NUMBER}(\.{_NUMBER})*((a|b|rc){_NUMBER})?(\.post{_NUMBER})?(\.dev{_NUMBER})?(\+[a-z0-9]+(\.[a-z0-9]+)*)?"
)


class Bundle(Rule):
    """Packs targets into a reproducible archive whose libraries run without Python, with its provenance."""

    rule: ClassVar[str] = "bundle"
    provides: ClassVar[str] = "bundle"

    targets: Annotated[list[Annotated[Dep, Needs()]], Field(min_length=1)]
    """The targets to ship. A `tvm_library` comes with an example, a self-test and a CMake file."""
    standalone: bool = False
    """Leaves out TVM's runtime and `mb_open`, which the library's own C interface does not need."""
    format: Literal["tar.gz", "wheel"] = "tar.gz"
    """A wheel is a Python package with this target's name, which needs only NumPy."""
    version: str | None = None
    """The wheel's version. The default is 0.1.0."""

    @field_validator("version")
    @classmethod
    def _python_version(cls, version: str) -> str:
        if not _VERSION.fullmatch(version):
            raise ValueError(
                f"expected a version such as '1.2.0', '2.0rc1' or '1.0.dev3', but found '{version}'"
            )
        return version

    def steps(self, planning: Planning) -> Sequence[Step]:
        labels = sorted({target.label for target in self.targets})
        args = BundleArguments(
            name=planning.name,
            targets=labels,
            standalone=self.standalone,
            format=self.format,
            version=self._wheel_version(planning.name),
        ).json()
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
                code=("modelbuild.runtime", "modelbuild_compiler.emit"),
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

    def _wheel_version(self, name: str) -> str | None:
        if self.format != "wheel":
            if self.version:
                raise BadAttribute("version", 'only a bundle with format = "wheel" has a version')
            return None
        package = package_name(name)
        is_taken = keyword.iskeyword(package) or package in {*sys.stdlib_module_names, "numpy"}
        if is_taken or not re.fullmatch(r"[a-z]([a-z0-9_]*[a-z0-9])?", package):
            raise BadAttribute(
                "format",
                f"a wheel is imported by its target's name, and '{package}' cannot be. Rename the target.",
            )
        return self.version or "0.1.0"
