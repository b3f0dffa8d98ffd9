"""The half of `gpu.py` that builds the models through the real rules, and packs them without weights."""

import argparse
import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

import gpu_seeded as seeded
import numpy as np
import onnx
import torch
from gpu_models import MODELS
from libraries import toml
from torch.utils.flop_counter import FlopCounterMode

import modelbuild
from modelbuild.runtime.api import PARAMETERS_FILE

HERE = Path(__file__).parent


def targets(name: str, device: str) -> dict[str, dict[str, Any]]:
    _, shape, dtype = seeded.INPUTS[name]
    given = {"name": "x", "shape": list(shape), "dtype": dtype} | (
        {"range": [0, 8000]} if dtype == "int64" else {}
    )
    export = {"model": f"gpu_models.py:{MODELS[name].__name__}", "inputs": [given], "precision": "fp16"}
    return {
        "checkpoint": {"rule": "checkpoint", "path": f"{name}.pt"},
        "weights": {"rule": "weights", "checkpoint": ":checkpoint"},
        "onnx": {"rule": "onnx", "weights": ":weights", **export},
        "library": {"rule": "tvm_library", "model": ":onnx", "device": device, "params": "separate"},
    }


def reference(name: str, workspace: Path, folder: Path) -> dict[str, int]:
    """Stores the checkpoint and what PyTorch gives in fp32, and counts the least that a run has to do."""
    model, x = seeded.torch_model(name), torch.from_numpy(seeded.given(name))
    torch.save(model.state_dict(), workspace / f"{name}.pt")
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        output = model(x).numpy()
    np.save(folder / seeded.EXPECTED, seeded.sampled(output))
    layers = [layer for layer in model.modules() if not isinstance(layer, torch.nn.Embedding)]
    weights = sum(each.numel() for layer in layers for each in layer.parameters(recurse=False))
    return {"operations": counter.get_total_flops(), "bytes": 2 * weights + x.nbytes + output.nbytes}


def pack(built: Path, folder: Path) -> None:
    """The ONNX model reads its weights from the library's file of parameters."""
    shutil.copytree(
        built / "library", folder, ignore=shutil.ignore_patterns(PARAMETERS_FILE), dirs_exist_ok=True
    )
    _, places = seeded.layout(json.loads((folder / "manifest.json").read_text())["parameters"])
    model = onnx.load(built / "onnx" / seeded.GRAPH)
    for tensor in (tensor for tensor in model.graph.initializer if tensor.name in places):
        if not np.array_equal(onnx.numpy_helper.to_array(tensor), seeded.weight(tensor.name, tensor.dims)):
            sys.exit(f"the export changed {tensor.name}, so its seed does not give it")
        onnx.external_data_helper.set_external_data(tensor, PARAMETERS_FILE, *places[tensor.name])
        tensor.ClearField("raw_data")
    (folder / seeded.GRAPH).write_bytes(model.SerializeToString())


def main(options: argparse.Namespace) -> int:
    if unknown := set(options.models) - MODELS.keys():
        sys.exit(f"unknown models: {', '.join(sorted(unknown))}")
    names = options.models or list(MODELS)
    with tempfile.TemporaryDirectory() as scratch:
        workspace, packed = options.folder or Path(scratch, "workspace"), Path(scratch, "gpu-benchmark")
        for folder in (workspace, *(packed / name for name in names)):
            folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(HERE / "gpu_models.py", workspace)
        tables = "".join(f"{name} = {toml(targets(name, options.device))}\n" for name in names)
        (workspace / "buildfile.toml").write_text(f'[workspace]\ncache = "cache"\n\n[target]\n{tables}')
        index = {name: reference(name, workspace, packed / name) for name in names}
        labels = [f"//{name}:{target}" for name in names for target in ("onnx", "library")]
        if code := subprocess.run(
            [sys.executable, "-P", "-m", "modelbuild", "build", *labels], cwd=workspace
        ).returncode:
            return code
        for name in names:
            pack(workspace / "out" / name, packed / name)
            if json.loads((packed / name / "manifest.json").read_text())["gpu_code"] == "source":
                sys.exit("the libraries are in source form. Install the extra `cuda`.")

        (packed / seeded.INDEX).write_text(json.dumps(index, indent=2))
        for file in ("gpu.py", "gpu_models.py", "gpu_run.py", "gpu_seeded.py"):
            shutil.copy(HERE / file, packed)
        runtime = Path(modelbuild.__file__).with_name("runtime")
        shutil.copytree(runtime, packed / "modelbuild/runtime", ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(modelbuild.__file__, packed / "modelbuild")
        with tarfile.open(options.archive, "w:gz") as archive:
            archive.add(packed, packed.name)
    print(f"{options.archive}: {options.archive.stat().st_size / 1e6:.1f} MB")
    return 0
