"""What tracing a step's processes costs: the same steps with it, and with MODELBUILD_TRACE=off.

    python benchmarks/tracing.py [--rounds 5] [--files 1000] [STEP...]

Each time is a whole build into an empty cache, less the same build of a step that does nothing with tracing
off, and the least of its rounds. Without tracing, Python's own reads are still discovered and hashed.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

RULES = """
from modelbuild.api import PythonName, PythonRule

class Call(PythonRule):
    rule = "call"
    function: PythonName

    def run(self, context):
        context.load(self.function.text)()
"""
STEPS = {
    "nothing": "pass",
    "imports": "import torch; from transformers import BertModel",
    "export": """
    import torch
    layers = [torch.nn.TransformerEncoderLayer(64, 4, batch_first=True) for _ in range(2)]
    torch.onnx.export(torch.nn.Sequential(*layers).eval(), (torch.ones(1, 8, 64),), verbose=False)""",
    "images": """
    import glob, PIL.Image
    [PIL.Image.open(path).resize((224, 224)) for path in glob.glob("images/*")]""",
    # The worst case: nothing but calls that name a file, by a process that only tracing sees.
    "cat": "import os; os.system('cat images/* > /dev/null')",
}


def prepare(folder: Path, files: int) -> None:
    (folder / "rules.py").write_text(RULES)
    targets = "".join(f'[target.{name}]\nrule = "call"\nfunction = "{name}_.py:run"\n' for name in STEPS)
    (folder / "buildfile.toml").write_text(f'[workspace]\nrules = ["rules.py"]\n{targets}')
    for name, body in STEPS.items():
        (folder / f"{name}_.py").write_text(f"def run():\n    {body.strip()}\n")
    (folder / "images").mkdir()
    random = np.random.default_rng(0)
    for number in range(files):
        coarse = Image.fromarray(random.integers(0, 256, (24, 32, 3), np.uint8))
        coarse.resize((500, 375)).save(folder / f"images/{number}.jpg")


def seconds(folder: Path, step: str, trace: str) -> float:
    shutil.rmtree(folder / "cache", ignore_errors=True)
    command = [sys.executable, "-P", "-m", "modelbuild", "build", "--cache-dir", "cache", f"//:{step}"]
    env = {**os.environ, "MODELBUILD_TRACE": trace}
    began = time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=False)
    took = time.perf_counter() - began
    if done.returncode or ("cannot be traced" in done.stderr) != (trace == "off"):
        sys.exit(done.stderr)
    return took


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("steps", nargs="*", default=list(STEPS)[1:], metavar="STEP", help=", ".join(STEPS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--files", type=int, default=1000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as top:
        prepare(folder := Path(top), options.files)

        def fastest(step: str) -> list[float]:
            seconds(folder, step, "on")  # Resolves the graph, and fills the page cache.
            rounds = [[seconds(folder, step, t) for t in ("off", "on")] for _ in range(options.rounds)]
            return [min(times) for times in zip(*rounds, strict=True)]

        start, traced_start = fastest("nothing")
        print(f"a step that does nothing takes {(traced_start - start) * 1000:+.0f} ms with tracing")
        for step in options.steps:
            off, on = (time - start for time in fastest(step))
            cost = (
                f"{(on - off) / options.files * 1000:.2f} ms a file"
                if step == "cat"
                else f"{on / off - 1:+.1%}"
            )
            print(f"{step:<10}off {off:6.2f} s   on {on:6.2f} s   {on - off:+.2f} s ({cost})")


if __name__ == "__main__":
    main()
