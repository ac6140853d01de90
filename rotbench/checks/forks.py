"""Child processes that start in milliseconds, as copies of one that has already imported PyTorch."""

import os
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import IO, Self

from rotbench.checks.child import Child, serve


def _import_all(modules: Iterable[str]) -> None:
    for module in modules:
        import_module(module)


def _fork(channel: int) -> int:
    """Fork the server. The copy uses the three streams that were sent through a socket."""
    with socket.socket(fileno=os.dup(channel)) as receiver:
        _, streams, _, _ = socket.recv_fds(receiver, 1, 3)
    if not (process := os.fork()):
        # The server has run no parallel loop, so the copy has lost no threads and may start its own.
        os.environ["ROTLOSS_FORKED_BEFORE_TORCH"] = str(os.getpid())
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
    for stream in streams:
        os.close(stream)
    if not process:
        serve()
    return process


class _Forked:
    """The part of `subprocess.Popen` that `Child` uses, for a process whose parent is the server."""

    def __init__(self, server: "ForkServer", log: IO[bytes]) -> None:
        (requests, to_child), (from_child, results) = os.pipe(), os.pipe()
        self.stdin, self.stdout = os.fdopen(to_child, "wb"), os.fdopen(from_child, "rb")
        self._server, self._code = server, None
        try:
            self.pid = server.fork_onto([requests, results, log.fileno()])
        finally:
            os.close(requests)
            os.close(results)

    def wait(self) -> int | None:
        if self._code is None:
            self._code = self._server.wait_for(self.pid)  # type: ignore[assignment]
        return self._code

    def kill(self) -> None:
        if self._code is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self.stdin, self.stdout:
            self.wait()


class _Fork(Child):
    def __init__(self, server: "ForkServer") -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it)
        self._process = _Forked(server, self._log)  # type: ignore[assignment]
        self.pid = self._process.pid


class ForkServer:
    """Starts children in which `modules` are already imported, and at the same addresses.

    Only Linux can safely fork a process that has loaded PyTorch. Elsewhere each child is a new process.
    """

    def __init__(self, modules: Iterable[str]) -> None:
        self._import = partial(_import_all, tuple(modules))
        self._lock = threading.Lock()
        self._server: Child | None = None
        if sys.platform == "linux":
            self._channel, theirs = socket.socketpair()
            with theirs:
                self._their_channel = theirs.fileno()
                self._server = Child(descriptors=[self._their_channel])

    def start_child(self) -> Child:
        if self._server:
            return _Fork(self)
        child = Child()
        child.run(self._import)
        return child

    def fork_onto(self, streams: list[int]) -> int:
        assert self._server
        with self._lock:
            self._server.run(self._import)
            socket.send_fds(self._channel, [b"."], streams)
            return self._server.run(partial(_fork, self._their_channel))

    def wait_for(self, process: int) -> int:
        assert self._server
        with self._lock:
            return os.waitstatus_to_exitcode(self._server.run(partial(os.waitpid, process, 0))[1])

    def close(self) -> None:
        if self._server:
            self._server.close()
            self._channel.close()
