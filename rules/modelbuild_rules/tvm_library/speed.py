"""Times a library: for `check.max_latency_ms`, and to warn when ONNX Runtime is far faster."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path

import onnxruntime

from modelbuild.api import Context
from modelbuild.runtime import Model
from modelbuild.runtime.api import processor, read_manifest
from modelbuild_compiler.feedback import Feedback
from modelbuild_rules.shared.checks.samples import Feed
from modelbuild_rules.shared.checks.stateful import StatefulReference, opener_with
from modelbuild_rules.shared.graphs.files import OnnxModel
from modelbuild_rules.shared.libraries.loading import load_here
from modelbuild_rules.tvm_library.steps import SpeedResults

#: A graph's state, and the sizes of its dimensions.
Carrying = tuple[Feedback, dict[str, int]]

#: How many times slower than ONNX Runtime a library may be without a warning.
_SLOW_FOR_HOST = 3
#: ONNX Runtime uses all of this machine's instructions, and a library for another device may not.
_SLOW_FOR_OTHERS = 8
#: A smaller difference can be the cost of the call itself.
_NEGLIGIBLE_MS = 0.2


def latency_ms(library: Path, feed: Feed, board: str | None) -> float:
    """The median time of one inference, on the board or else on as many cores as the device has."""
    if board:
        from modelbuild_rules.tvm_library.remote import open_remote  # It imports all of TVM.

        with open_remote(library, board) as remote:
            remote(feed)
            return _median_ms(remote.seconds)
    model = load_here(library, threads=min(read_manifest(library).device.cores, processor.cores()))
    _afresh(model, feed)
    return _median_ms(lambda: _seconds(time.perf_counter, lambda: _afresh(model, feed)))


def _afresh(model: Model, feed: Feed) -> None:
    """A generator's context would fill."""
    model.reset()
    model(**feed)


def compare(
    context: Context, library: Path, model: OnnxModel, feed: Feed, carried: Carrying | None = None
) -> None:
    """Each side runs on the calling thread and is charged its CPU time, which other jobs hardly change."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    opened = opener_with(options)
    ours = load_here(library, threads=1)
    if carried:
        reference = StatefulReference(model, *carried, opener=opened)
        theirs_ms, ours_ms = _best_ms(lambda: reference.run([feed])), _best_ms(lambda: _afresh(ours, feed))
    else:
        theirs = opened(model)
        theirs_ms, ours_ms = _best_ms(lambda: theirs(feed)), _best_ms(lambda: ours(**feed))
    ratio = ours_ms / theirs_ms
    SpeedResults(
        one_core_ms=float(f"{ours_ms:.3g}"),
        reference_one_core_ms=float(f"{theirs_ms:.3g}"),
        time_over_onnxruntime=round(ratio, 2),
    ).report(context)
    limit = _SLOW_FOR_HOST if read_manifest(library).device.is_host else _SLOW_FOR_OTHERS
    if ratio > limit and ours_ms - theirs_ms > _NEGLIGIBLE_MS:
        context.warn(
            f"the library is {ratio:.1f} times slower than ONNX Runtime on one core of this machine "
            f"({ours_ms:.3g} ms against {theirs_ms:.3g} ms). `modelbuild bench` compares them in full, and "
            "`schedules` from a tvm_tune target may help."
        )


def _seconds(clock: Callable[[], float], run: Callable[[], object]) -> float:
    start = clock()
    run()
    return clock() - start


def _median_ms(measure: Callable[[], float]) -> float:
    times: list[float] = []
    while len(times) < 5 or (len(times) < 200 and sum(times) < 1):
        times.append(measure())
    return statistics.median(times) * 1000


def _best_ms(run: Callable[[], object]) -> float:
    """The first run pays for allocating, so there are at least two."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < 50 and sum(times) < 0.05):
        times.append(_seconds(time.thread_time, run))
    return max(min(times), time.get_clock_info("thread_time").resolution) * 1000
