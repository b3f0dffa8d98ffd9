"""A real Dask scheduler and two worker processes, all on loopback."""

import os
import subprocess
import sys

from distributed import Client

from harness import QUIET_TOOLS, free_port


class Cluster:
    """Each worker has a folder and a cache of its own, and sees no checkout."""

    def __init__(self, folder):
        self.folder, self.address = folder, f"tcp://127.0.0.1:{free_port()}"
        (folder / "shared").mkdir()
        self.flags = ["--executor", self.address, "--remote-cache", folder / "shared"]
        port = self.address.rpartition(":")[2]
        self.processes = {}
        self.start("scheduler", "dask_scheduler", "--host", "127.0.0.1", "--port", port)

    def start(self, name, program, *arguments):
        (home := self.folder / name).mkdir()
        quiet = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        env = {**os.environ, **QUIET_TOOLS, "MODELBUILD_CACHE_DIR": str(home / "cache")}
        env["PATH"] = f"{home}/bin:{env['PATH']}"
        env["PYTHONPATH"] = str(home / "packages")
        (home / "packages").mkdir()
        with open(home / "log", "wb") as log:
            command = [sys.executable, "-m", f"distributed.cli.{program}", *quiet, *arguments]
            self.processes[name] = subprocess.Popen(command, cwd=home, env=env, stdout=log, stderr=log)

    def add_worker(self, name, *arguments):
        self.start(
            name,
            "dask_worker",
            self.address,
            "--host",
            "127.0.0.1",
            "--no-nanny",
            "--nthreads",
            "1",
            *arguments,
        )

    def wait_for(self, workers):
        with Client(self.address, timeout=120, set_as_default=False) as client:
            client.wait_for_workers(workers, timeout=120)

    def worker_of(self, path):
        return next((name for name in self.processes if path.startswith(f"{self.folder}/{name}/")), None)
