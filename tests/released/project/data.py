"""The functions that the build file names."""

import os

import numpy as np


def noise(count):
    random = np.random.default_rng(int(os.environ["SEED"]))
    for _ in range(count):
        yield {"image": random.standard_normal((3, 16, 16), np.float32)}


def agreement(outputs, labels, reference, inputs):
    assert len(labels) == len(inputs["image"])
    return (outputs["logits"].argmax(1) == reference["logits"].argmax(1)).mean()


def shout(text):
    return text.upper()
