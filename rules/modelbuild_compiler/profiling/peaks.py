"""Measures the most that this machine multiplies and reads in a second, in a device's instructions."""

import os
import threading
import time
import timeit
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

import numpy as np
import tvm
from tvm import tirx

from modelbuild_compiler.codegen.arithmetic import identity
from modelbuild_compiler.codegen.dot import broadcast, multiply_add, widen
from modelbuild_compiler.codegen.writer import Writer
from modelbuild_compiler.emit.folding import callable_here
from modelbuild_compiler.ir.view import Buffer
from modelbuild_compiler.target.dot import Dot, dot_for
from modelbuild_compiler.target.llvm import cpu_target
from modelbuild_compiler.target.machine import Machine
from modelbuild_compiler.target.processor import processor_of

#: A bandwidth is the best of this many readings, each of this length.
_READINGS, _SECONDS = 20, 0.008
#: A reading is the median of its pieces, which leaves out interruptions as that of a layer's times does.
_PIECES = 16
_DEPTH, _STREAMS = 16, 8
#: Blocks are measured in powers of two, from the first size for each thread to the second for all.
_SMALLEST, _LARGEST = 1 << 15, 1 << 29

#: Measures a rate per second, once.
Gauge = Callable[[], float]


class Peaks:
    """All figures are for `threads` threads together. A bandwidth is measured only once."""

    def __init__(self, machine: Machine, threads: int) -> None:
        self._processor, self._target, self._threads = processor_of(machine), cpu_target(machine), threads
        #: Bytes per second, by the size of the block that is read over and over.
        self.bandwidths: dict[int, float] = {}

    def multiplier(self, is_integer: bool) -> Gauge:
        """Of multiply-adds, by a tile of registers whose operands are in the nearest cache."""
        processor = self._processor
        step = dot_for(*(("uint8", "int8") if is_integer else ("float32", "float32")), processor)
        vectors = max(2, step.registers // 8)
        rows = (step.registers - vectors - 1) // vectors
        buffers = [
            Buffer(0, _DEPTH * rows * step.group, step.data, False),
            Buffer(1, _DEPTH * vectors * step.lanes * step.group, "int8" if is_integer else step.data, False),
            Buffer(2, rows * vectors * step.lanes, step.result, False),
        ]
        write = partial(_multiply, step=step, rows=rows, vectors=vectors)
        return self._gauge(buffers, write, rows * vectors * step.lanes * step.group)

    def bandwidth(self, size: int) -> float:
        """Bytes per second, from a block of at most this size, and so from the cache that holds it."""
        block = min(1 << (max(size, _SMALLEST * self._threads).bit_length() - 1), _LARGEST)
        if block not in self.bandwidths:
            lanes = self._processor.lanes
            own = max(1, block // (4 * self._threads * lanes * _STREAMS)) * lanes * _STREAMS
            buffers = [Buffer(0, own, "float32", False), Buffer(1, lanes * _STREAMS, "float32", False)]
            gauge = self._gauge(buffers, partial(_read, lanes=lanes), 4 * own)
            self.bandwidths[block] = max(gauge() for _ in range(_READINGS))
        return self.bandwidths[block]

    def _gauge(self, buffers: Sequence[Buffer], write: Callable[..., None], per_pass: int) -> Gauge:
        count = Buffer(len(buffers), 1, "int64", False)
        writer = Writer([count, *buffers])
        write(writer, writer.let(writer.load(count, 0)), *buffers)
        function = callable_here({"peak": writer.function()}, self._target)["peak"]
        arrays = [
            [tvm.runtime.tensor(np.ones(buffer.size, buffer.dtype)) for buffer in buffers]
            for _ in range(self._threads)
        ]
        cores, start = sorted(os.sched_getaffinity(0)), threading.Barrier(self._threads)

        passes = _passes_for(lambda n: function(tvm.runtime.tensor(np.array([n], "int64")), *arrays[0]))
        calls = min(passes, _PIECES)

        def take_part(thread: int) -> float:
            # A thread that has just woken often shares a core with another for milliseconds.
            os.sched_setaffinity(0, np.array_split(cores, self._threads)[thread].tolist() or cores)
            call = partial(
                function, tvm.runtime.tensor(np.array([passes // calls], "int64")), *arrays[thread]
            )
            start.wait()
            return passes // calls * per_pass / median(timeit.repeat(call, repeat=calls, number=1))

        def measure() -> float:
            with ThreadPoolExecutor(self._threads) as pool:
                # A library's faster thread takes over from its slower one, so their rates add up.
                rates = list(pool.map(take_part, range(self._threads)))
            return sum(rates) * min(1, len(cores) / self._threads)

        return measure


def _passes_for(run: Callable[[int], object]) -> int:
    """As many as fill a reading. It goes by the thread's own time, which a busy machine does not lengthen."""
    run(passes := 1)
    while True:
        began = time.thread_time()
        run(passes)
        if (taken := time.thread_time() - began) >= _SECONDS / 8:
            return max(1, round(passes * _SECONDS / taken))
        passes *= 8


def _multiply(
    writer: Writer,
    passes: tirx.Var,
    data: Buffer,
    weights: Buffer,
    out: Buffer,
    step: Dot,
    rows: int,
    vectors: int,
) -> None:
    totals = [writer.variable(identity("add", step.result, step.lanes)) for _ in range(rows * vectors)]
    chunk = step.lanes * step.group
    with writer.loop(passes) as number:
        k = writer.let(tirx.Mod(number, tirx.IntImm("int64", _DEPTH)))
        loaded = (writer.load(weights, (k * vectors + n) * chunk, chunk) for n in range(vectors))
        factors = [writer.let(widen(step, each)) for each in loaded]
        for row in range(rows):
            value = writer.let(broadcast(step, writer.load(data, (k * rows + row) * step.group, step.group)))
            for total, factor in zip(totals[row * vectors :], factors, strict=False):
                total.set(multiply_add(step, total.value, value, factor))
    for n, total in enumerate(totals):
        writer.store(out, n * step.lanes, total.value, step.lanes)


def _read(writer: Writer, passes: tirx.Var, block: Buffer, out: Buffer, lanes: int) -> None:
    """Several streams at once keep more lines on their way than one does."""
    totals = [writer.variable(identity("add", "float32", lanes)) for _ in range(_STREAMS)]
    length = block.size // (2 * lanes * (_STREAMS // 2))
    with writer.loop(passes), writer.loop(length) as position:
        for n, total in enumerate(totals):
            start = ((n // 2 * length + position) * 2 + n % 2) * lanes
            total.set(total.value + writer.load(block, start, lanes))
    for n, total in enumerate(totals):
        writer.store(out, n * lanes, total.value, lanes)
