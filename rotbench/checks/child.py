"""Running jobs in a new process, so that one which crashes or hangs is a result like any other."""

import faulthandler
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import dropwhile
from pathlib import Path
from typing import Any, NamedTuple

import rotloss
import rotref
from rotbench.losses.source import users_line

Job = Callable[[], Any]
Setup = Callable[[], AbstractContextManager[Any]]
_TIMEOUT = "Timeout ("  # how faulthandler begins


class Died(NamedTuple):
    """The result of the job during which the process ended. No result follows it."""

    how: str
    last_words: str  # the user's line that it was at, or else what it printed


def _environment(folder: str) -> dict[str, str]:
    roots = [str(Path(package.__path__[0]).parent) for package in (rotloss, rotref)]
    roots.append(str(Path(__file__).parents[2]))
    paths = dict.fromkeys(filter(None, [*sys.path, *roots]))  # so that a user's modules are found again
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    if not os.access(os.environ.get("TRITON_HOME") or Path.home(), os.W_OK):
        environment.setdefault("TRITON_CACHE_DIR", folder)
    return environment


def _died(code: int, log: str, timeout: float | None) -> Died:
    dump = list(dropwhile(lambda line: not line.startswith((_TIMEOUT, "Fatal Python")), log.splitlines()))
    stack = [(file, int(line)) for file, line in re.findall(r'File "(.*)", line (\d+)', "\n".join(dump))]
    if dump and dump[0].startswith(_TIMEOUT):
        how = f"was stopped after {timeout:g} seconds"
    elif code < 0:
        how = f"was killed by signal {-code} ({signal.strsignal(-code)})"
    else:
        how = f"exited with {code}"
    return Died(how, users_line(stack) or "\n".join(dump[:6]) or log.strip()[-400:])


@contextmanager
def in_child(
    jobs: Sequence[Job],
    variables: Mapping[str, str] = {},
    setup: Setup = nullcontext,
    timeout: float | None = None,
) -> Iterator[Iterator[Any]]:
    """Start the jobs at once, and yield an iterator that waits for each result.

    `variables` are added to the environment. `setup` is entered before any job is unpickled, which is
    what imports a user's file. `timeout` is in seconds, for each job.
    """
    with tempfile.TemporaryDirectory() as folder:
        orders, log = Path(folder, "jobs"), Path(folder, "log")
        with orders.open("wb") as file:
            pickler = pickle.Pickler(file)  # one for all, so that what they share is written once
            for item in ((setup, len(jobs), timeout), *jobs):
                pickler.dump(item)
        with log.open("wb") as errors:
            child = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()", str(orders)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=_environment(folder) | dict(variables),
            )

        def results() -> Iterator[Any]:
            assert child.stdout
            try:
                for _ in jobs:
                    yield pickle.load(child.stdout)
            except (EOFError, pickle.UnpicklingError):
                yield _died(child.wait(), log.read_text(errors="replace"), timeout)

        with child:
            try:
                yield results()
            finally:
                child.kill()


def _end_with_parent(lifeline: int) -> None:
    os.read(lifeline, 1)  # nothing is ever written: this returns when the parent's end closes
    os._exit(1)


def serve() -> None:
    """The child's side of `in_child`."""
    threading.Thread(target=_end_with_parent, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    faulthandler.enable(all_threads=False)
    with os.fdopen(os.dup(1), "wb") as pipe, Path(sys.argv[1]).open("rb") as file:
        os.dup2(2, 1)  # whatever a compiler or a user's file prints must stay out of the results
        orders = pickle.Unpickler(file)
        setup, count, timeout = orders.load()
        with setup():
            for _ in range(count):
                if timeout:
                    faulthandler.dump_traceback_later(timeout, exit=True)
                pickle.dump(orders.load()(), pipe)
                pipe.flush()
