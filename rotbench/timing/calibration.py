"""Fixed workloads that tell how fast the machine is right now. None uses the code under test."""

import time
from functools import cache

import torch

from rotbench.timing.clock import Work

# A new workload makes old baselines incomparable, so it needs a new number.
VERSION = 1


@cache
def calibration(device: str) -> Work:
    """About half the overhead of small operators under autograd, and half arithmetic: as a loss's call is."""
    small = torch.linspace(0, 1, 64, device=device).requires_grad_()
    large = torch.linspace(0, 1, 2**15 if device == "cpu" else 2**22, device=device)
    out = torch.empty_like(large)

    def work() -> None:
        torch.autograd.grad(((small * small + small).sigmoid() * small).sum(), small)
        for _ in range(4):
            torch.sigmoid(large, out=out)

    work()
    return work


def cores_are_free() -> bool:
    """Whether every one of torch's threads gets a core to itself."""
    large = torch.ones(2**16 * torch.get_num_threads())
    large.sigmoid_()
    start, used = time.perf_counter(), time.process_time()
    while (passed := time.perf_counter() - start) < 0.05:
        large.sigmoid_()
    return time.process_time() - used > 0.92 * passed * torch.get_num_threads()
