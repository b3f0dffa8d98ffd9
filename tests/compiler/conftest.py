import pytest

from also_cuda import compile_for_cuda
from modelbuild_rules.tvm_library.compiling import Recipe


@pytest.fixture(autouse=True)
def also_for_cuda(monkeypatch):
    build = Recipe.build

    def build_both(recipe, graph, embedded, folder):
        result = build(recipe, graph, embedded, folder)
        if not recipe.device.cuda:
            compile_for_cuda(graph, recipe.dims)
        return result

    monkeypatch.setattr(Recipe, "build", build_both)
