"""Both halves of benchmarks/gpu.py, with this processor for a device. No time is judged."""

import subprocess
import sys
import tarfile

import numpy as np

from harness import REPOSITORY


def test_the_archive_checks_its_model_before_timing_it(tmp_path):
    archive, script = tmp_path / "gpu.tar.gz", REPOSITORY / "benchmarks/gpu.py"
    subprocess.run([sys.executable, script, "prepare", archive, "volume", "--device", "host"], check=True)
    with tarfile.open(archive) as files:
        files.extractall(tmp_path, filter="data")
    assert not list(tmp_path.rglob("*.safetensors"))

    def run():
        command = [sys.executable, "gpu-benchmark/gpu.py", "run", "--seconds", "0"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    done = run()
    assert done.returncode == 0, done.stdout + done.stderr
    (row,) = (line.split(" | ") for line in done.stdout.splitlines() if "Conv3d" in line)
    assert all(float(cell) > 0 for cell in row[1:7])

    (stored,) = tmp_path.rglob("expected.npy")
    np.save(stored, np.load(stored) + 0.1)
    done = run()
    assert done.returncode == 1 and "is wrong by" in done.stdout
