import pytest

import stand_in_gpu
from compiler import graphs
from modelbuild_compiler.gpu import nvrtc
from modelbuild_rules.tvm_library.compiling import Recipe


@pytest.fixture
def binaries(monkeypatch):
    """While it lasts, `host` is a GPU, which the stand-in driver plays. It collects what NVRTC makes."""
    made, build, compile_source = [], Recipe.build, nvrtc.compile_source

    def build_for_the_stand_in(recipe, graph, embedded, folder):
        manifest, warnings = build(recipe, graph, embedded, folder)
        for name, value in stand_in_gpu.machine_for(folder).items():
            monkeypatch.setenv(name, value)
        return manifest, [
            warning for warning in warnings if "integers do not use tensor cores" not in warning
        ]

    stand_in_gpu.driver()
    monkeypatch.setitem(graphs.DEVICES, "host", graphs.DEVICES["cuda-sm80"])
    monkeypatch.setattr(Recipe, "build", build_for_the_stand_in)
    monkeypatch.setattr(
        nvrtc, "compile_source", lambda *given: made.append(compile_source(*given)) or made[-1]
    )
    return made
