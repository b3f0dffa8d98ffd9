"""Attention as one kernel. Keys and values are read where they lie, and scores never leave the cache.

For many queries, vectors lie across a tile of them. Then a softmax needs no sum across lanes, and runs over
blocks of keys. For few, as in decoding, vectors lie along the head, and the heads that share keys go
together. Both pass over the keys that the bias hides.
"""

from modelbuild_compiler.codegen.attention.few import FewQueries
from modelbuild_compiler.codegen.attention.many import ManyQueries
from modelbuild_compiler.codegen.writer import (
    Writer,
    at_least,
    below,
)
from modelbuild_compiler.ir.extents import ceil_div
from modelbuild_compiler.ir.kernel import Kernel
from modelbuild_compiler.target.processor import Processor


def write(
    writer: Writer,
    kernel: Kernel,
    processor: Processor,
    lanes: int,
    vectors: int,
    keys: int,
    block: int,
    heads: int,
    few: int,
    parallel: int,
) -> None:
    batch, shared, group, queries, _ = kernel.out.shape
    if (is_few := below(queries, few + 1)) is not False:
        with writer.when(is_few), writer.tasks([batch, shared, group // heads, queries], parallel) as at:
            FewQueries(writer, kernel, lanes, [at[0], at[1], at[2] * heads, at[3]]).write(heads, processor)
    if (is_many := at_least(queries, few + 1)) is not False:
        tile = vectors * lanes
        with (
            writer.when(is_many),
            writer.tasks([batch, shared, group, ceil_div(queries, tile)], parallel) as at,
        ):
            ManyQueries(writer, kernel, lanes, [*at[:3], at[3] * tile]).write(vectors, keys, block)
