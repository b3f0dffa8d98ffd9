"""The `dataset` rule: arrays, image folders and loaders."""

import io

import numpy as np
import pytest
from PIL import Image

from rules.support import Project, normal

LOADERS = """
import numpy as np

def whole(count):
    return {"x": np.random.rand(count, 2), "labels": range(count)}

def endless():
    buffer = np.loadtxt("start.txt")
    while True:
        buffer += 1
        yield {"x": buffer}

def ragged():
    return [{"x": np.arange(size), "labels": size} for size in (2, 0, 3)]

def listed():
    return {"x": [[0, 1], [], [0, 1, 2]], "labels": [2, 0, 3]}

def ranks():
    return [{"x": np.zeros(shape)} for shape in (2, (2, 3))]

def failing():
    return {}["missing"]
"""


def add_image(project, name, colour, size=(6, 4)):
    content = io.BytesIO()
    Image.new("RGB" if isinstance(colour, tuple) else "L", size, colour).save(content, "PNG")
    project.write(name, content.getvalue())


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("datasets"))
    x, labels = normal(10, 3), np.repeat([0, 1], 5)
    project.add_dataset("plain", x=x, labels=labels)
    np.savez_compressed(project / "packed.npz", labels=labels, x=np.asfortranarray(x))
    project.add("packed", "dataset", path="packed.npz")
    project.add("limited", "dataset", path="plain.npz", limit=4)
    project.add_dataset("uneven", x=x, labels=labels[:9])
    project.add_dataset("holed", x=np.where(np.arange(10)[:, None] == 7, np.nan, x))
    project.add_dataset("pickled", x=np.array([{}], object))
    project.write("cut.npz", (project / "plain.npz").read_bytes()[:-30])
    project.add("cut", "dataset", path="cut.npz")

    add_image(project, "pets/dog/a b.PNG", (255, 0, 51))
    add_image(project, "pets/cat/é.png", 102, size=(12, 9))
    project.write("pets/cat/._é.png", b"left by macOS")
    images = {"input": "x", "size": [2, 3], "mean": [0.2], "std": [0.5, 0.5, 0.25]}
    project.add("pets", "dataset", path="pets", images=images)
    project.add("unsized", "dataset", path="pets")
    project.add("raw", "dataset", path="pets", images={"raw": True})
    project.add(
        "uncut", "dataset", path="pets", images={"resize": 2, "crop": False, "interpolation": "bicubic"}
    )
    members = {f"x[{n}]": np.arange(size) for n, size in enumerate((2, 0, 3))}
    project.add_dataset("members", **members, labels=[2, 0, 3])
    project.add_dataset("gap", **{"x[0]": x[0], "x[2]": x[1]})
    for digit in (2, 10):
        add_image(project, f"digits/{digit}/0.png", 255)
    project.add("digits", "dataset", path="digits")
    project.write("scrap/0.png", b"not an image")
    project.add("scrap", "dataset", path="scrap")

    project.write("load.py", LOADERS)
    project.write("start.txt", "1 2")
    project.add("whole", "dataset", loader="load.py:whole", args={"count": 3})
    project.add("endless", "dataset", loader="load.py:endless", limit=2)
    for name in ("ragged", "listed", "ranks", "failing"):
        project.add(name, "dataset", loader=f"load.py:{name}")
    return project.make()


def samples(project, name):
    return dict(np.load(project.output(name, "samples.npz")))


def test_the_same_arrays_give_the_same_bytes_however_they_were_saved(built):
    assert built.report("plain")["files"] == built.report("packed")["files"]


def test_a_limit_spreads_over_sorted_classes(built):
    assert samples(built, "limited")["labels"].tolist() == [0, 0, 1, 1]


def test_images_are_resized_normalized_and_labelled_by_folder(built):
    pets = samples(built, "pets")
    assert (pets["x"].shape, pets["labels"].tolist()) == ((2, 3, 2, 3), [0, 1])
    np.testing.assert_allclose(pets["x"][:, :, 0, 0], [[0.4, 0.4, 0.8], [1.6, -0.4, 0]], atol=1e-6)
    digits = samples(built, "digits")
    assert (digits["arr_0"].shape, digits["labels"].tolist()) == ((2, 1, 4, 6), [10, 2])


def test_samples_may_differ_in_shape_however_they_are_given(built):
    assert (
        built.report("ragged")["files"] == built.report("listed")["files"] == built.report("members")["files"]
    )
    assert built.metrics("ragged")["arrays"] == {"labels": "int64[3]", "x": "int64[3, 0-3]"}
    assert samples(built, "ragged")["x[2]"].tolist() == [0, 1, 2]


def test_images_keep_their_own_sizes_and_pixels(built):
    assert built.metrics("unsized")["arrays"]["arr_0"] == "float32[2, 3, 4-9, 6-12]"
    assert built.metrics("uncut")["arrays"]["arr_0"] == "float32[2, 3, 2, 2-3]"
    assert built.metrics("raw")["arrays"]["arr_0"] == "uint8[2, 4-9, 6-12, 3]"
    assert samples(built, "raw")["arr_0[1]"][0, 0].tolist() == [255, 0, 51]


@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        ("uneven", "'x' has 10, 'labels' has 9"),
        ("holed", "NaN or infinity, first in sample 7"),
        ("pickled", "not an .npz file of numeric arrays"),
        ("cut", "not a whole .npz file"),
        ("gap", "holds 'x[2]', but not 'x[1]'"),
        ("scrap", "0.png cannot be read as an image"),
        ("ranks", "sample 1 of load.py:ranks"),
        ("failing", "in failing"),
    ],
)
def test_bad_data_is_named(built, name, phrase):
    assert phrase in built.error(name)


def test_a_loader_is_seeded_and_runs_again_when_a_file_that_it_read_changes(built):
    np.testing.assert_equal(samples(built, "whole")["x"], np.random.RandomState(0).rand(3, 2))
    assert samples(built, "endless")["x"].tolist() == [[2, 3], [3, 4]]
    built.write("start.txt", "5 6")
    assert built.make().outcome.built == {"//:endless"}
    assert samples(built, "endless")["x"].tolist() == [[6, 7], [7, 8]]
