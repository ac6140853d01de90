"""Running a module on two processes. Each of them starts in this file."""

import os
import runpy
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path


def torchrun(module, *arguments):
    launch = "--nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    paths = os.pathsep.join([str(Path(__file__).parents[1]), *map(os.path.abspath, sys.path)])
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch.split(), "-m", __name__, module, *arguments],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": paths},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def gloo_threads():
    names = []
    for path in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # a thread that has just ended
            names.append(path.read_text())
    return [name for name in names if "gloo" in name]


if __name__ == "__main__":
    del sys.argv[0]
    try:
        kept = runpy.run_module(sys.argv[0], run_name="__main__")  # as a script's globals are, until exit
    finally:
        deadline = time.monotonic() + 10  # a thread stays listed for a moment after it was joined
        while gloo_threads() and time.monotonic() < deadline:
            time.sleep(0.01)
        # One that outlives the program aborts it at exit, but only now and then. This fails every time.
        assert not gloo_threads(), "Gloo's threads outlived the program"
