"""No way of ending may look like a pass.

A user's loss can end the process with any status: by os._exit(), from C, or in an atexit hook. So a
command runs in a forked child, and the parent, which runs none of the user's code, sets the exit status.
"""

import faulthandler
import mmap
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

# Shared with the child: whether its command has finished, with which status, and the step that it is at.
_FINISHED, _STATUS, _STEP, _SIZE = 0, 1, 2, 256
_shared = mmap.mmap(-1, _SIZE)


def note_step(label: str) -> None:
    _shared[_STEP:] = label.encode(errors="replace")[: _SIZE - _STEP].ljust(_SIZE - _STEP)


def _wait_for(child: int) -> NoReturn:
    forwarded = set()

    def forward(number: int, _: Any) -> None:
        forwarded.add(number)
        with suppress(ProcessLookupError):
            os.kill(child, number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, forward)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if -code in forwarded:
        signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    if _shared[_FINISHED] and (_shared[_STATUS] or not code):
        os._exit(_shared[_STATUS])
    how = f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}"
    when = "after its report" if _shared[_FINISHED] else "before the run had finished"
    step = "" if _shared[_FINISHED] else _shared[_STEP:].decode(errors="replace").strip()
    if step:
        when += f", at {step}"
    print(f"Error: the process {how} {when}", file=sys.stderr, flush=True)
    os._exit(1)


def _follow_parent(lifeline: int) -> None:
    """End this process when its parent ends.

    A killed parent cannot forward a signal, but its end of the pipe closes.
    """

    def watch() -> None:
        with suppress(OSError):
            os.read(lifeline, 1)
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    last = -1.0

    def interrupt(*_: Any) -> None:
        """Handle only the first Ctrl-C.

        It arrives from both the terminal and the parent, and the second one would stop the cleanup.
        """
        nonlocal last
        if time.monotonic() - last > 0.5:
            last = time.monotonic()
            raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, interrupt)


@contextmanager
def supervised() -> Iterator[None]:
    """Run the block in a child process, while the parent reports its exit status.

    There is no child on Windows, which cannot fork, or once PyTorch is loaded, because its threads would not
    survive a fork.
    """
    if not hasattr(os, "fork") or "torch" in sys.modules:
        yield
        return
    sys.stdout.flush()
    lifeline, held_by_parent = os.pipe()
    if child := os.fork():
        _wait_for(child)
    os.close(held_by_parent)
    os.environ["ROTLOSS_FORKED_BEFORE_TORCH"] = str(os.getpid())  # or the kernels would keep to one thread
    _follow_parent(lifeline)
    if sys.stderr:
        faulthandler.enable(all_threads=False)  # a crash names the line that it happened in
    process, status = os.getpid(), 1
    try:
        yield
    except SystemExit as leaving:
        status = int(leaving.code or 0)
        raise
    finally:
        if os.getpid() == process:  # and not one that a loss has forked
            _shared[_STATUS], _shared[_FINISHED] = status, True
