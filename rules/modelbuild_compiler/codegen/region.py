"""The part of its result that a member of a chain computes at a time."""

from dataclasses import dataclass

from modelbuild_compiler.codegen.writer import Expr
from modelbuild_compiler.sizes import Extent


@dataclass(frozen=True)
class Region:
    """A product's rows count through all axes but the last, and a stencil's through the first two."""

    row: Expr
    rows: Extent
    column: Expr
    columns: Extent
