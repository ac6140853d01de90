"""The calibration's own process: a fixed workload, timed on request.

It is run by its path, and imports neither rotbench nor any loss. For each line that it reads, it
writes the workload's best time and its mean processor time over a few short bursts.
"""

import os
import signal
import sys
from time import perf_counter, thread_time

import torch

_BURST, _BURSTS = 0.002, 4  # as in clock.py


def serve(device: str) -> None:
    torch.set_num_threads(1)
    small = torch.linspace(0, 1, 64, device=device).requires_grad_()
    large = torch.linspace(0, 1, 2**15 if device == "cpu" else 2**22, device=device)
    out = torch.empty_like(large)

    def burst(calls: int) -> float:
        """About half the overhead of small operators under autograd and half arithmetic, like a loss."""
        start = perf_counter()
        for _ in range(calls):
            torch.autograd.grad(((small * small + small).sigmoid() * small).sum(), small)
            for _ in range(4):
                torch.sigmoid(large, out=out)
        if device != "cpu":
            torch.cuda.synchronize(device)
        return (perf_counter() - start) / calls

    calls = max(1, round(_BURST / min(burst(1) for _ in range(20))))
    for _ in sys.stdin:
        start = thread_time()
        best = min(burst(calls) for _ in range(_BURSTS))
        print(best, (thread_time() - start) / (calls * _BURSTS), flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # it ends when its parent closes the pipe
    serve(sys.argv[1])
    os._exit(0)  # PyTorch's own shutdown takes half a second
