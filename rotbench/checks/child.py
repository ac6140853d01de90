"""Child processes that run jobs, so that a job which crashes or hangs gives a result like any other."""

import faulthandler
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from itertools import dropwhile
from pathlib import Path
from queue import SimpleQueue
from typing import Any, BinaryIO, Self, TypeVar

T = TypeVar("T")
ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
_TIMEOUT = "Timeout ("  # how faulthandler begins its message


class Died(ChildProcessError):
    """The child process ended during a job."""

    def __init__(self, how: str, last_words: str = "") -> None:
        super().__init__(f"a child process {how}")
        self.how = how
        self.last_words = last_words  # the user's line that it had reached, or else what it printed


def _died(code: int, log: str, timeout: float | None) -> Died:
    from rotbench.losses.source import users_line  # here, so that a child can choose its version of rotloss

    dump = list(dropwhile(lambda line: not line.startswith((_TIMEOUT, "Fatal Python")), log.splitlines()))
    stack = [(file, int(line)) for file, line in re.findall(r'File "(.*)", line (\d+)', "\n".join(dump))]
    if dump and dump[0].startswith(_TIMEOUT):
        how = f"was stopped after {timeout:g} seconds"
    elif code < 0:
        how = f"was killed by signal {-code} ({signal.strsignal(-code)})"
    else:
        how = f"exited with {code}"
    return Died(how, users_line(stack) or "\n".join(dump[:6]) or log.strip()[-400:])


@cache
def _temporary_cache() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


def _environment() -> dict[str, str]:
    specs = filter(None, map(find_spec, ("rotloss", "rotref")))
    roots = [str(Path(spec.origin).parents[1]) for spec in specs if spec.origin]
    roots.append(str(Path(__file__).parents[2]))
    paths = dict.fromkeys(filter(None, [*sys.path, *roots]))  # so that a user's modules are found again
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    if not os.access(os.environ.get("TRITON_HOME") or Path.home(), os.W_OK):
        environment.setdefault("TRITON_CACHE_DIR", _temporary_cache().name)
    return environment


class Child:
    """A new Python process that runs one job at a time. It ends when it is closed or when its parent ends.

    `variables` are added to its environment, and it inherits the file `descriptors`. The constructor does
    not wait for the process to start.
    """

    def __init__(self, variables: Mapping[str, str] | None = None, descriptors: Sequence[int] = ()) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            pass_fds=descriptors,
            env=_environment() | dict(variables or {}),
        )
        self.pid = self._process.pid

    def run(self, job: Callable[[], T], timeout: float | None = None) -> T:
        """Return the job's result. Raise `Died` if it raises, crashes or exceeds `timeout` seconds."""
        requests, results = self._process.stdin, self._process.stdout
        assert requests
        assert results
        request = pickle.dumps(job), timeout
        try:
            pickle.dump(request, requests)
            requests.flush()
            return pickle.load(results)
        except (OSError, EOFError, pickle.UnpicklingError):
            code = self._process.wait()
        self._log.seek(0)
        raise _died(code, self._log.read().decode(errors="replace"), timeout)

    def kill(self) -> None:
        """End the process. Another thread that is waiting in `run` then gets `Died`."""
        self._process.kill()

    def close(self) -> None:
        with suppress(OSError), self._process:  # closing a pipe fails if it still holds a request
            self.kill()
        self._log.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _receive(pipe: BinaryIO, requests: SimpleQueue[Any]) -> None:
    """Read requests in a thread, so that the child notices during a job too when its parent has ended."""
    try:
        while True:
            requests.put(pickle.load(pipe))
    finally:
        os._exit(1)


def serve() -> None:
    """Run the jobs that `Child.run` sends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C, and then ends this process
    faulthandler.enable(all_threads=False)
    requests: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_receive, args=(os.fdopen(os.dup(0), "rb"), requests), daemon=True).start()
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # whatever a compiler or a user's file prints must stay out of the results
    try:
        while True:
            job, timeout = requests.get()
            if timeout:
                faulthandler.dump_traceback_later(timeout, exit=True)
            result = pickle.loads(job)()  # unpickling is what imports a user's file
            faulthandler.cancel_dump_traceback_later()
            pickle.dump(result, results)
            results.flush()
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)  # a normal exit would wait for the pipe that the other thread is reading
