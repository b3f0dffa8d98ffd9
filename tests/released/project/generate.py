"""Writes the project's binary inputs, and PyTorch's answers for two sets of weights."""

from pathlib import Path

import numpy as np
import onnx
import torch
from net import Net
from PIL import Image


def trained(seed):
    torch.manual_seed(seed)
    net = Net(10)
    for layer in (net.body[0], net.body[3], net.body[4], net.head):
        torch.nn.init.kaiming_normal_(layer.weight)
    net(torch.randn(8, 3, 16, 16) + seed)
    return net.eval().requires_grad_(False)


first, second, images = trained(0), trained(1), torch.randn(8, 3, 16, 16)
tensors = {name.replace("head.", "classifier."): value for name, value in first.state_dict().items()}
torch.save({"epoch": 3, "state_dict": {**tensors, "auxiliary.weight": torch.ones(2)}}, "net.pt")
np.savez("retrained.npz", **second.state_dict())
np.savez("test.npz", image=images, labels=first(images).argmax(1))
np.savez("answers.npz", image=images[:4], logits=first(images[:4]), retrained=second(images[:4]))

for label in "01":
    Path("photos", label).mkdir(parents=True)
    Image.new("RGB", (24, 20), (200 * int(label), 90, 30)).save(f"photos/{label}/plain.png")

LINEAR = """<ir_version: 7, opset_import: ["": 11]>
linear (float[batch, 2] x) => (float[batch, 2] y) <float[2, 2] w = {1, 2, 3, 4}> { y = MatMul(x, w) }"""
onnx.save(onnx.parser.parse_model(LINEAR), "linear.onnx")
