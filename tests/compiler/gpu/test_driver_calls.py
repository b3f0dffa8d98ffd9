"""A library's host side, against the stand-in driver. That shows its calls to be right, and nothing more."""

import ctypes
import itertools
import os
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest

import stand_in_gpu
from compiler.graphs import platform
from compiler.ranged import RangedGraph
from modelbuild.runtime import ModelError, load
from modelbuild_compiler.feedback import Feedback
from modelbuild_compiler.frontend.parameters import split_model
from modelbuild_rules.shared.libraries.parts import write_parameters
from modelbuild_rules.tvm_library.compiling import Recipe

WEIGHTS = np.arange(15, dtype="float32").reshape(3, 5) - 7
NO_GPU, OLD_DRIVER, OLD_GPU, GPU_MEMORY, GPU_ARENA, GPU_ALIGNMENT, FORKED, DRIVER = *range(64, 71), 1000


def rows(count, start=0):
    return np.arange(start, start + 3 * count, dtype="float32").reshape(count, 3)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """y = x @ WEIGHTS + the number of runs so far, which is its state."""
    graph, folder = RangedGraph(rows=(1, 40, 4)), tmp_path_factory.mktemp("library")
    product, before = graph.op("MatMul", graph.input("rows", 3), graph.parameter(WEIGHTS)), graph.input(1)
    graph.check(graph.op("Add", product, before))
    graph.check(after := graph.op("Add", before, np.float32(1)))
    parts = split_model(graph.model())
    Feedback.of(parts.graph).with_state({before: after}).store(parts.graph)
    write_parameters(parts.values, folder)
    Recipe(platform("cuda-sm80"), graph.dims).build(parts.graph, None, folder)
    return folder, stand_in_gpu.machine_for(folder)


class Library:
    def __init__(self, folder):
        self.folder, self.c, self.driver = (
            folder,
            ctypes.CDLL(str(folder / "model.so")),
            stand_in_gpu.driver(),
        )
        self.c.model_error.restype = ctypes.c_char_p
        self.handle = ctypes.c_void_p()

    def open(self, options=None):
        return self.c.model_open(ctypes.byref(self.handle), options)

    def close(self):
        self.c.model_close(self.handle)
        self.handle = ctypes.c_void_p()

    def call(self, function, count, source, target, *more):
        assert self.c.model_set_dim(self.handle, 0, ctypes.c_int64(count)) == 0
        buffers = (ctypes.byref(ctypes.c_void_p(address)) for address in (source, target))
        return self.c[function](self.handle, *buffers, *more)

    def run(self, x):
        y = np.empty((len(x), 5), "float32")
        return self.call("model_run", len(x), x.ctypes.data, y.ctypes.data), y

    @contextmanager
    def calls(self):
        """Counts the driver's calls."""
        counts, log = Counter(), self.folder / "log"
        with pytest.MonkeyPatch.context() as patch:
            log.write_text("")
            patch.setenv("GPU_LOG", str(log))
            yield counts
        counts.update(log.read_text().split())


@pytest.fixture
def library(built, monkeypatch):
    for name, value in built[1].items():
        monkeypatch.setenv(name, value)
    library = Library(built[0])
    held = library.driver.things_held()
    yield library
    library.close()
    assert library.driver.things_held() == held


def test_weights_go_up_once_and_runs_that_repeat_replay_a_graph(library):
    with library.calls() as opening:
        assert library.open() == 0
    # Only the one block for the weights and the arena stays.
    assert opening["cuMemAlloc_v2"] - opening["cuMemFree_v2"] == 1
    sizes = [2, 7] * 5
    for number, count in enumerate(sizes):
        with library.calls() as running:
            code, y = library.run(rows(count, number))
        assert code == 0
        np.testing.assert_array_equal(y, rows(count, number) @ WEIGHTS + number)
        assert (running["cuMemAlloc_v2"], running["cuMemcpyHtoDAsync_v2"]) == (int(not number), 1)
        assert (running["cuGraphLaunch"], bool(running["cuLaunchKernel"])) == (int(number >= 2), number < 4)
    assert library.c.model_reset(library.handle) == 0
    for number, count in enumerate(n for n in range(1, 25) for _ in range(4)):
        np.testing.assert_array_equal(library.run(rows(count))[1], rows(count) @ WEIGHTS + number)


def test_runs_on_a_caller_s_streams_and_memory_follow_one_another_without_waiting(library):
    driver, context, x = library.driver, ctypes.c_void_p(), rows(4)
    assert library.open() == 0
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    driver.cuCtxPushCurrent_v2(context)
    streams, (source, target) = [ctypes.c_void_p(), ctypes.c_void_p()], (ctypes.c_void_p(), ctypes.c_void_p())
    for stream, address in zip(streams, (source, target), strict=True):
        driver.cuStreamCreate(ctypes.byref(stream), 1)
        driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(256))
    driver.cuMemcpyHtoDAsync_v2(source, x.ctypes, ctypes.c_size_t(x.nbytes), streams[0])
    with library.calls() as calls:
        for stream in [*streams, None] * 3:
            assert library.call("model_run_on", 4, source.value, target.value, stream) == 0
    assert calls["cuGraphLaunch"] == 7
    assert not [name for name in calls if "Mem" in name or "Synchronize" in name]
    y = np.empty((4, 5), "float32")
    driver.cuMemcpyDtoHAsync_v2(y.ctypes, target, ctypes.c_size_t(y.nbytes), None)
    driver.cuStreamSynchronize(None)
    np.testing.assert_array_equal(y, x @ WEIGHTS + 8)
    assert library.call("model_run_on", 4, source.value + 4, target.value, None) == GPU_ALIGNMENT

    for stream, address in zip(streams, (source, target), strict=True):
        driver.cuStreamDestroy_v2(stream)
        driver.cuMemFree_v2(address)
    driver.cuCtxPopCurrent_v2(ctypes.byref(context))
    driver.cuDevicePrimaryCtxRelease_v2(0)


@pytest.mark.parametrize(
    ("machine", "code", "words"),
    [
        ({"GPU_FAILS": "cuInit:1:100"}, NO_GPU, "needs an NVIDIA GPU"),
        ({"GPU_DRIVER": "11080"}, OLD_DRIVER, "for CUDA 12"),
        ({"GPU_ARCHITECTURE": "75"}, OLD_GPU, "sm_80 or later"),
        ({"GPU_ARCHITECTURE": "90", "GPU_DRIVER": "12020"}, OLD_DRIVER, "later generation than sm_80"),
        ({"GPU_FAILS": "cuMemAlloc_v2:1:2"}, GPU_MEMORY, "not enough free memory"),
        ({"GPU_FAILS": "cuInit:1:803"}, DRIVER + 803, "the driver's own words"),
        ({"GPU_ARCHITECTURE": "86", "GPU_DRIVER": "12000"}, 0, "no error"),
        ({"GPU_ARCHITECTURE": "120", "GPU_DRIVER": "13000"}, 0, "no error"),
    ],
)
def test_what_a_machine_lacks_is_named(library, monkeypatch, machine, code, words):
    for name, value in machine.items():
        monkeypatch.setenv(name, value)
    assert library.open() == code
    assert words in library.c.model_error(code).decode()
    assert bool(library.handle) == (not code)


def test_python_names_an_old_driver_and_runs_with_a_new_one(library, monkeypatch):
    model = load(library.folder)
    model.set_params({model.param_names[0]: 2 * WEIGHTS})
    np.testing.assert_array_equal(*model(rows(3)).values(), rows(3) @ WEIGHTS * 2)
    del model
    monkeypatch.setenv("GPU_DRIVER", "11080")
    with pytest.raises(ModelError, match=r"driver for CUDA 12 or later, and this machine's is for 11\.8"):
        load(library.folder)


def test_any_call_may_fail_and_nothing_is_lost_or_passed_over(library, monkeypatch):
    held = library.driver.things_held()
    for number in itertools.count(1):
        monkeypatch.setenv("GPU_FAILS", f"*:{number}:719")
        codes = [library.open()]
        codes += [library.run(rows(2))[0] for _ in range(4 * (not codes[0]))]
        monkeypatch.delenv("GPU_FAILS")
        library.close()
        assert library.driver.things_held() == held, number
        if not any(codes):
            break
        assert [code for code in codes if code] == [DRIVER + 719], number
    assert number > 50


def test_a_caller_s_arena_and_a_forked_child_are_refused(library):
    arena = np.empty(1 << 20, "uint8")
    assert library.open((ctypes.c_size_t * 10)(0, arena.ctypes.data, arena.size)) == GPU_ARENA
    assert library.open() == 0
    if not (child := os.fork()):
        os._exit(library.run(rows(1))[0])
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == FORKED
