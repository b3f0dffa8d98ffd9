"""No size makes a library touch memory outside its tensors: each lies against a page that faults."""

import ctypes
import mmap
import multiprocessing

import numpy as np
import pytest

from compiler.ranged import RangedGraph
from compiler.ranges.test_dimensions import IMAGES, attention, image_network

_LIBC = ctypes.CDLL(None)
ERROR_DIM = 13


def fenced(array, at_end):
    room = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), "uint8")
    for fence in (0, room + mmap.PAGESIZE):
        assert not _LIBC.mprotect(ctypes.c_void_p(pages.ctypes.data + fence), mmap.PAGESIZE, 0)
    start = mmap.PAGESIZE + (room - array.nbytes) * at_end
    copy = pages[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def run_at_many_sizes(graph, manifest, folder):
    library, model = ctypes.CDLL(str(folder / "model.so")), ctypes.c_void_p()
    library.model_output_shape.restype = ctypes.POINTER(ctypes.c_int64)
    arena = fenced(np.full(manifest.arena_bytes, 0xFF, "uint8"), True)
    options = (ctypes.c_size_t * 10)(2, arena.ctypes.data, arena.size)
    assert library.model_open(ctypes.byref(model), options) == 0

    def run(inputs, outputs):
        pointers = ((ctypes.c_void_p * 9)(*(a.ctypes.data for a in side)) for side in (inputs, outputs))
        return library.model_run(model, *pointers)

    assert run([], []) == ERROR_DIM and not library.model_output_shape(model, 0)
    for number, sizes in enumerate(graph.some_sizes(20)):
        for position, dim in enumerate(manifest.dims):
            assert library.model_set_dim(model, position, ctypes.c_int64(sizes[dim.name])) == 0
        graph.feed = graph.feed_at(sizes)
        outputs = {
            t.name: fenced(
                np.zeros(library.model_output_shape(model, n)[: len(t.shape)], t.dtype), number % 2
            )
            for n, t in enumerate(manifest.outputs)
        }
        inputs = [fenced(array, number % 2) for array in graph.feed.values()]
        assert run(inputs, outputs.values()) == 0
        graph.compare(outputs)
    assert library.model_set_dim(model, 0, ctypes.c_int64(manifest.dims[0].max + 1)) == ERROR_DIM
    assert library.model_set_dim(model, len(manifest.dims), ctypes.c_int64(1)) == ERROR_DIM
    assert run(inputs, outputs.values()) == ERROR_DIM


@pytest.mark.parametrize(
    ("network", "dims"), [(attention, {"batch": (1, 3, 2), "sequence": (1, 80, 50)}), (image_network, IMAGES)]
)
def test_buffers_of_exact_size_are_enough(tmp_path, network, dims):
    graph = RangedGraph(**dims)
    network(graph)
    manifest, _ = graph.build(tmp_path)
    arguments = graph, manifest, tmp_path
    child = multiprocessing.get_context("fork").Process(target=run_at_many_sizes, args=arguments)
    child.start()
    child.join()
    assert child.exitcode == 0
