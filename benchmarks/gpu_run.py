"""The half of `gpu.py` that measures. Inputs and outputs stay on the GPU, and each call is waited for."""

import argparse
import ctypes
import importlib.util
import json
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import gpu_seeded as seeded
import numpy as np

from modelbuild.runtime import ModelError, load

#: Dense fp16 TFLOP/s with fp32 sums, and GB/s, by the words in a card's name. The first that fits applies.
PEAKS = {
    "H200": (989, 4800),
    "H100 PCIe": (756, 2000),
    "H100": (989, 3350),
    "A100 80GB": (312, 2039),
    "A100": (312, 1555),
    "L40S": (362, 864),
    "L4": (121, 300),
    "A10": (125, 600),
    "T4": (65, 320),
    "4090": (165, 1008),
    "3090": (71, 936),
}
#: The most that our time may be over each peer's.
AIMS = {"PyTorch": 0.5, "ONNX Runtime": 1.0}
#: Of the largest stored value.
MOST_ERROR = 2e-2


@dataclass(frozen=True)
class Contender:
    """`call` returns when the GPU has finished, and `output` then fetches the result."""

    call: Callable[[], object]
    output: Callable[[], np.ndarray]


class Gpu:
    def __init__(self) -> None:
        self._driver, context, name = (
            ctypes.CDLL("libcuda.so.1"),
            ctypes.c_void_p(),
            ctypes.create_string_buffer(256),
        )
        self("cuInit", 0)
        self("cuDeviceGetName", name, len(name), 0)
        self("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self("cuCtxPushCurrent_v2", context)
        self.name = name.value.decode()

    def __call__(self, function: str, *arguments: object) -> None:
        if result := getattr(self._driver, function)(*arguments):
            sys.exit(f"{function} failed with CUDA's error {result}")

    def upload(self, array: np.ndarray) -> ctypes.c_void_p:
        address, size = ctypes.c_void_p(), ctypes.c_size_t(array.nbytes)
        self("cuMemAlloc_v2", ctypes.byref(address), size)
        self("cuMemcpyHtoDAsync_v2", address, array.ctypes, size, None)
        self("cuStreamSynchronize", None)
        return address

    def download(self, address: ctypes.c_void_p, array: np.ndarray) -> np.ndarray:
        self("cuMemcpyDtoHAsync_v2", array.ctypes, address, ctypes.c_size_t(array.nbytes), None)
        self("cuStreamSynchronize", None)
        return array


def with_result(function: Callable[[], object], fetch: Callable) -> Contender:
    return Contender(function, lambda: fetch(function()))


def ours(folder: Path, x: np.ndarray, gpu: Gpu | None) -> Contender:
    model = load(folder)
    if not gpu:
        return with_result(lambda: model(x), lambda outputs: outputs[model.output_names[0]])
    (result,) = model(x).values()
    library, handle = ctypes.CDLL(str(folder / "model.so")), ctypes.c_void_p()
    library.model_error.restype = ctypes.c_char_p

    def check(code: int) -> None:
        if code:
            raise ModelError(library.model_error(code).decode())

    # The fourth word of `model_options` is the path of the parameters.
    options = (ctypes.c_char_p * 10)(None, None, None, bytes(folder / "params.safetensors"))
    check(library.model_open(ctypes.byref(handle), options))
    source, target = gpu.upload(x), gpu.upload(np.full_like(result, np.nan))
    inputs, outputs = ctypes.pointer(source), ctypes.pointer(target)

    def call() -> None:
        check(library.model_run_on(handle, inputs, outputs, None))
        gpu("cuStreamSynchronize", None)

    return Contender(call, lambda: gpu.download(target, result))


def pytorch(folder: Path, x: np.ndarray, gpu: Gpu | None) -> Contender | None:
    if not importlib.util.find_spec("torch"):
        return None
    import torch

    if gpu and not torch.cuda.is_available():
        return None
    torch.backends.cudnn.benchmark = True
    place = ("cuda", torch.float16) if gpu else ("cpu", torch.float32)
    model, given = seeded.torch_model(folder.name).to(*place), torch.from_numpy(x)
    given = given.to(*place) if given.is_floating_point() else given.to(place[0])

    @torch.inference_mode()
    def call() -> torch.Tensor:
        result = model(given)
        if gpu:
            torch.cuda.synchronize()
        return result

    return with_result(call, lambda result: result.cpu().numpy())


def onnx_runtime(folder: Path, x: np.ndarray, gpu: Gpu | None) -> Contender | None:
    if not importlib.util.find_spec("onnxruntime"):
        return None
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    provider, place = ("CUDAExecutionProvider", "cuda") if gpu else ("CPUExecutionProvider", "cpu")
    if provider not in onnxruntime.get_available_providers():
        return None
    session = onnxruntime.InferenceSession(folder / seeded.GRAPH, providers=[provider])
    # It falls back to the CPU if it cannot load cuDNN.
    if session.get_providers()[0] != provider:
        return None
    binding, given = session.io_binding(), onnxruntime.OrtValue.ortvalue_from_numpy(x, place, 0)
    binding.bind_ortvalue_input("x", given)
    binding.bind_output(session.get_outputs()[0].name, place)
    return Contender(
        lambda: (session.run_with_iobinding(binding), given), lambda: binding.copy_outputs_to_cpu()[0]
    )


def error_of(contender: Contender, expected: np.ndarray) -> float:
    """The worst of three calls: a library launches its kernels in the first, and then replays a graph."""
    errors = [
        (contender.call(), np.abs(seeded.sampled(contender.output()) - expected).max())[1] for _ in range(3)
    ]
    return float(np.max(errors) / np.abs(expected).max())


def milliseconds(contender: Contender, seconds: float) -> float:
    times, end = [], time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        started = time.perf_counter()
        contender.call()
        times.append(time.perf_counter() - started)
    return 1e3 * median(times)


def write_weights(folder: Path, manifest: dict) -> None:
    tensors = {tensor["name"]: tensor for tensor in manifest["parameters"]}
    header, places = seeded.layout(manifest["parameters"])
    with (folder / "params.safetensors").open("wb") as file:
        file.write(header)
        for name in places:
            file.write(seeded.weight(name, tensors[name]["shape"]).astype(tensors[name]["dtype"]).tobytes())


def measure(root: Path, options: argparse.Namespace) -> int:
    index = json.loads((root / seeded.INDEX).read_text())
    manifests = {name: json.loads((root / name / "manifest.json").read_text()) for name in index}
    for name, manifest in manifests.items():
        write_weights(root / name, manifest)
    load(root / name)  # It says best why this machine cannot run them.
    gpu = Gpu() if manifest["device"]["cuda"] else None
    words = set(gpu.name.replace("-", " ").split()) if gpu else set()
    peak = options.peak or next((rates for card, rates in PEAKS.items() if words >= set(card.split())), None)
    print(f"Libraries for {manifest['device']['name']}, on {gpu.name if gpu else 'this processor'}\n")
    print("| model | error | ms | PyTorch ms | ratio | ONNX Runtime ms | ratio | share of the peak |")
    print("|---" * 8 + "|")

    problems = []
    for name, work in index.items():
        folder, x, title = root / name, seeded.given(name), seeded.INPUTS[name][0]
        expected, library = np.load(folder / seeded.EXPECTED), ours(folder, x, gpu)
        if not (error := error_of(library, expected)) <= MOST_ERROR:
            problems.append(f"{title} is wrong by {error:.2g} of its largest value, and was not timed.")
            continue
        own = milliseconds(library, options.seconds)
        cells = [title, f"{error:.1e}", f"{own:.3f}"]
        for (peer_name, aim), make in zip(AIMS.items(), (pytorch, onnx_runtime), strict=True):
            try:
                peer = make(folder, x, gpu)
                is_right = peer and error_of(peer, expected) <= MOST_ERROR
            except Exception as failure:  # One peer's trouble should not cost the other figures.
                print(f"{peer_name} failed on {title}: {failure}", file=sys.stderr)
                cells += ["failed", ""]
                continue
            if not peer:
                cells += ["absent", ""]
                continue
            theirs = milliseconds(peer, options.seconds)
            cells += [f"{theirs:.3f}" + " (wrong)" * (not is_right), f"{own / theirs:.2f}"]
            if gpu and own > aim * theirs:
                problems.append(
                    f"{title} takes {own / theirs:.2f} of {peer_name}'s time, and the aim is {aim}."
                )
        least = peak and max(work["operations"] / peak[0] / 1e9, work["bytes"] / peak[1] / 1e6)
        print(
            f"| {' | '.join(cells)} | {f'{least / own:.1%}' if least else 'give --peak' * bool(gpu)} |",
            flush=True,
        )
    print("", *problems, sep="\n")
    return int(bool(problems))


def main(options: argparse.Namespace) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "gpu-benchmark") if options.archive else Path(__file__).absolute().parent
        if options.archive:
            with tarfile.open(options.archive) as archive:
                archive.extractall(scratch, filter="data")
        if not (root / seeded.INDEX).exists():
            sys.exit("Give the archive that `prepare` wrote.")
        try:
            return measure(root, options)
        except ModelError as error:
            sys.exit(str(error))
