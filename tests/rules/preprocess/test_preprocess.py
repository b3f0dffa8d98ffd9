"""The `preprocess` rule: its graphs and their libraries give Pillow's pixels, for photos of any size."""

import numpy as np
import onnx
import pytest
from onnx import helper
from PIL import Image

from modelbuild.api import ActionError
from modelbuild.runtime import load
from modelbuild_rules.preprocess import verify
from modelbuild_rules.preprocess.settings import settle
from modelbuild_rules.preprocess.steps import PreprocessArguments
from modelbuild_rules.shared.checks.signature import signature_of
from rules.support import Net, Project, relative_error

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
RANGE = {"height": {"max": 300, "typical": 48}, "width": {"max": 300, "typical": 64}}


def resize(image, size, how):
    """Columns first, which Pillow 13 does not choose for a photo that is over twice as tall as wide."""
    return image.resize((size[0], image.height), how).resize(size, how)


def shorter(image, side, how):
    return resize(image, [each * side // min(image.size) for each in image.size], how)


def centre(image, height, width, halve=round):
    left, top = (halve(margin / 2) for margin in (image.width - width, image.height - height))
    return image.crop((left, top, left + width, top + height))


def boxed(image, how):
    height, width = round(image.height * 20 / image.width), round(image.width * 12 / image.height)
    image = resize(image, (max(1, min(20, width)), max(1, min(12, height))), how)
    canvas = Image.new("RGB", (20, 12), (114, 114, 114))
    canvas.paste(image, ((20 - image.width) // 2, (12 - image.height) // 2))
    return canvas


# For a model that gives back its uint8 [1, height, width, 3]: the attributes, and the same in Pillow.
FITS = {
    "bicubic": (
        {"resize": 19, "crop": [12, 16], "interpolation": "bicubic"},
        lambda image: centre(shorter(image, 19, Image.BICUBIC), 12, 16),
    ),
    "floored": (
        {"resize": 16, "crop": 16, "crop_offset": "floor", "interpolation": "nearest"},
        lambda image: centre(shorter(image, 16, Image.NEAREST), 16, 16, int),
    ),
    "stretched": ({"resize": [9, 14]}, lambda image: resize(image, (14, 9), Image.BILINEAR)),
    "boxed": ({"letterbox": [12, 20], "interpolation": "lanczos"}, lambda image: boxed(image, Image.LANCZOS)),
    "cropped": ({"crop": [8, 11], "bgr": True}, lambda image: np.asarray(centre(image, 8, 11))[..., ::-1]),
    "whole": ({"resize": 10}, lambda image: shorter(image, 10, Image.BILINEAR)),
}
COMPILED = ["bicubic", "floored", "boxed", "whole"]


def identity(kind, shape):
    image, same = (helper.make_tensor_value_info(name, kind, shape) for name in ("image", "same"))
    graph = helper.make_graph([helper.make_node("Identity", ["image"], ["same"])], "g", [image], [same])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)


def classifier():
    net = Net(image=["batch", 3, 16, 16])
    features = net.node("Relu", "relu", net.conv("stem", "image", 3, 8))
    net.linear("logits", net.node("Flatten", "flat", features), 8 * 256, 4)
    return net.model("logits")


def photos(count, seed=0):
    """Noise of black and white overshoots the most."""
    random = np.random.default_rng(seed)
    sizes = [(1, 1), (300, 300), (1, 300), (300, 1), (16, 16), (32, 48), *random.integers(1, 301, (count, 2))]
    for number, size in enumerate(sizes):
        pixels = random.integers(0, 256, (*size, 3), np.uint8)
        yield pixels if number % 2 else pixels // 128 * 255


def normalized(photo):
    pixels = np.float32(centre(shorter(Image.fromarray(photo), 18, Image.BILINEAR), 16, 16)) / 255
    return np.float32((pixels - MEAN) / STD).transpose(2, 0, 1)[None]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("preprocess"))
    pixels = project.add_graph("pixels", identity(onnx.TensorProto.UINT8, [1, "rows", "columns", 3]))
    for name, (attributes, _) in FITS.items():
        project.add(name, "preprocess", model=pixels, **attributes)
    for name in COMPILED:
        project.add(f"{name}_library", "tvm_library", model=f":{name}", device="host", dims=RANGE)
    grey = project.add_graph("grey_model", identity(onnx.TensorProto.FLOAT, [1, 6, 6]))
    project.add("grey", "preprocess", model=grey, resize=[6, 6], mean=[0.5], std=[0.25])

    model = project.add_graph("model", classifier())
    for number, photo in enumerate(photos(6)):
        (project / f"photos/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(photo).save(project / f"photos/{number % 2}/{number:02}.png")
    check = {"data": project.add("raw", "dataset", path="photos", images={"raw": True})}
    project.add("folder", "dataset", path="photos", images={"raw": True, **FITS["boxed"][0]})
    usual = {"model": model, "resize": 18, "mean": MEAN, "std": STD}
    project.add("photo", "preprocess", **usual, check=check)
    project.add("int8", "quantize", model=":photo", calibration=":raw")
    project.add(
        "library", "tvm_library", model=":int8", device="host", dims=RANGE, params="separate", check=check
    )
    project.add("wrong_size", "preprocess", **usual, crop=12)
    project.add("wrong_name", "preprocess", **usual, input="imag")
    project.add("twice", "preprocess", model=":photo")
    return project.make()


@pytest.mark.parametrize("name", FITS)
def test_the_graph_gives_pillows_very_pixels(built, name):
    for photo in photos(6):
        np.testing.assert_array_equal(
            built.infer(name, image=photo)["same"][0], FITS[name][1](Image.fromarray(photo))
        )


@pytest.mark.parametrize("name", COMPILED)
def test_the_library_gives_pillows_very_pixels(built, name):
    library = load(built.output(f"{name}_library", ""))
    for photo in photos(200, seed=1):
        np.testing.assert_array_equal(library(image=photo)["same"][0], FITS[name][1](Image.fromarray(photo)))


def test_a_grey_model_gets_pillows_grey(built):
    for photo in photos(2):
        grey = np.float32(resize(Image.fromarray(photo).convert("L"), (6, 6), Image.BILINEAR))
        np.testing.assert_allclose(built.infer("grey", image=photo)["same"][0], grey / 255 * 4 - 2, atol=1e-6)


def test_raw_photos_of_many_sizes_check_and_calibrate_a_classifier(built):
    assert built.metrics("photo")["inputs"] == {"image": "uint8[height, width, 3]"}
    assert built.metrics("photo")["samples"] == built.metrics("library")["samples"] == 12
    assert built.metrics("photo")["accuracy"] == built.metrics("photo")["reference_accuracy"]
    assert built.metrics("int8")["int8_layers"] == 2
    library = load(built.output("library", ""))
    for photo in photos(3, seed=2):
        expected = built.infer("model", image=normalized(photo))["logits"]
        assert relative_error(built.infer("photo", image=photo)["logits"], expected) < 1e-5
        assert relative_error(library(image=photo)["logits"], expected) < 0.1


def test_a_seeded_photo_is_one_sample(built):
    assert built.metrics("bicubic")["samples"] == 3


def test_an_image_folder_is_fitted_alike(built):
    with np.load(built.output("folder", "samples.npz")) as arrays:
        for sample, photo in zip(arrays["arr_0"], list(photos(6))[::2], strict=False):
            np.testing.assert_array_equal(sample, built.infer("boxed", image=photo)["same"][0])


@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        ("wrong_size", "would become 12 by 12, but 'image' is float32[batch, 3, 16, 16]"),
        ("wrong_name", "Did you mean 'image'"),
        ("twice", "already"),
    ],
)
def test_attributes_that_do_not_suit_the_model_are_named(built, name, phrase):
    assert phrase in built.error(name)


def test_the_check_sees_one_pixel_that_is_one_step_off():
    args = PreprocessArguments(resize=[18], crop_offset="round", interpolation="bilinear", std=STD, bgr=False)
    settings, photo = settle(args, signature_of(classifier())), list(photos(1))[-1]
    wanted = verify.by_pillow(photo, settings)
    found = wanted.copy()
    found[0, 2, 3, 4] += 1 / 255 / STD[2]
    with pytest.raises(ActionError, match="by up to 1 of 255"):
        verify._require_same(wanted, found, photo, settings)
