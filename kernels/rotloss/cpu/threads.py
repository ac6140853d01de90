"""Running a worker on several threads."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import torch

from rotloss.cpu.jobs import THREADS
from rotloss.torch_internals import LIBRARY_PATH


def _was_forked() -> bool:
    """Return whether this process is a fork.

    Linux is asked, because this module may be imported only after the fork.
    """
    # Such a process has lost no threads.
    if os.environ.get("ROTLOSS_FORKED_BEFORE_TORCH") == str(os.getpid()):
        return False
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    except OSError:
        return False
    return bool(flags & 0x40)  # PF_FORKNOEXEC


_forked = _was_forked()


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)

# Jobs run on PyTorch's own OpenMP team. Its threads spin between operators, so they start within
# microseconds,
# and they would take the cores from a separate pool.
_run_on_team = getattr(ctypes.CDLL(LIBRARY_PATH), "GOMP_parallel", None)
if _run_on_team:
    _run_on_team.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    _run_on_team.restype = None


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "rotloss")


def run(function: Any, job: Any, shared: bool) -> None:
    """Run a worker on a job.

    `shared` says that the job is long enough (about ten microseconds) to use several threads.
    """
    # A forked child has lost the threads that its parent's team was made of, and would wait for ever.
    threads = torch.get_num_threads() if shared and not _forked else 1
    job[THREADS] = threads
    if threads == 1:
        function(job)
    elif _run_on_team:
        _run_on_team(function, job, threads, 0)  # A smaller team would make OpenMP end the other threads.
    else:
        helpers = [_pool().submit(function, job) for _ in range(threads - 1)]
        try:
            function(job)
        finally:
            for helper in helpers:
                helper.result()
