"""What PyTorch's own exporter lacks goes from a checkpoint to a library, and gives PyTorch's results."""

from pathlib import Path

import numpy as np
import pytest

from rules.onnx import lacking_models
from rules.onnx.test_export import add_export, seeded
from rules.onnx.test_faithfulness import in_library, in_pytorch
from rules.support import Project, normal

BATCH = {"batch": {"max": 4}}
LENGTHS = {"name": "lengths", "shape": ["batch"], "dtype": "int64", "range": [1, 6]}
SEQUENCES = [{"name": "x", "shape": ["batch", 6, 4]}, LENGTHS]
#: The inputs of each, its library's dims, and a feed of other sizes than it was traced at.
MODELS = {
    "Windows": (
        [{"name": "x", "shape": [2, 2, 9, "width"]}],
        {"width": {"min": 4, "max": 80}},
        {"x": normal(2, 2, 9, 23)},
    ),
    "Masking": ([{"name": "wave", "shape": ["batch", 160]}], BATCH, {"wave": normal(3, 160)}),
    "Poses": ([{"name": "x", "shape": ["batch", 4]}], BATCH, {"x": normal(3, 4)}),
    "Packing": (SEQUENCES, BATCH, {"x": normal(4, 6, 4), "lengths": np.int64([2, 5, 1, 4])}),
}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("lacking"))
    project.write("net.py", Path(lacking_models.__file__).read_bytes())
    for name, (inputs, dims, _) in MODELS.items():
        model = add_export(project, name, name, seeded(getattr(lacking_models, name)).state_dict(), inputs)
        project.add(f"{name}_library", "tvm_library", model=model, device="host", dims=dims)
    project.add("data", **project.targets["Packing"], args={"reads_data": True})
    state = seeded(lacking_models.Inverse).state_dict()
    add_export(project, "large", "Inverse", state, [{"name": "x", "shape": [65, 65]}])
    return project.make()


@pytest.mark.parametrize("name", MODELS)
def test_the_library_gives_what_pytorch_does(built, name):
    feed = MODELS[name][2]
    expected = in_pytorch(getattr(lacking_models, name), **feed)
    for found, wanted in zip(in_library(built, name, **feed), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-5, strict=True)


def test_the_data_of_a_packed_sequence_is_refused_with_its_line(built):
    for part in ("return packed.data.sum(0)", "pack_padded_sequence", "padded tensor instead"):
        assert part in built.error("data")


def test_a_matrix_too_large_to_invert_is_refused_with_the_limit(built):
    assert "up to 64 by 64, and these have 65 rows" in built.error("large")
