"""The kernel alone on a GPU: replayed from a CUDA graph, on inputs that rotate past the cache."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch

from rotbench.checks.inputs import Inputs
from rotbench.losses.loss import Loss
from rotbench.timing.clock import Samples, interleave

KERNEL, COPY = "kernel", "copy"
_MOST_COPIES = 256


def _captured(step: Callable[[int], object], copies: int) -> Callable[[], object]:
    step(0)  # compile before capturing
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = [step(i) for i in range(copies)]  # kept, so that the outputs rotate too

    def replay() -> object:
        graph.replay()
        return outputs

    replay()
    return replay


def _kernel_launches(call: Callable[[], object], device: torch.device) -> Callable[[], None] | None:
    """Return a function that repeats only the Triton launches of `call`, or None if it makes none.

    Their buffers are allocated and cleared here, so that work is left out of a graph.
    """
    if not find_spec("triton"):
        return None
    from rotloss.gpu import calls

    with calls.recording() as recorded:
        call()

    def launch() -> None:
        for each in recorded:
            calls.run(each, device)

    return launch if recorded else None


def time_kernel(loss: Loss, inputs: Inputs, seconds: float) -> dict[str, Samples]:
    """Return the seconds per launch of the loss's kernel, and of a device copy that moves as many bytes."""
    pred, target = inputs[:2]
    moved = 3 * pred.nbytes  # two boxes in, and a gradient out
    with torch.cuda.device(pred.device):
        cache = torch.cuda.get_device_properties(pred.device).L2_cache_size
        copies = min(_MOST_COPIES, 2 * cache // moved + 2)
        pairs = [(pred.detach().clone().requires_grad_(), target.clone()) for _ in range(copies)]
        launches = [_kernel_launches(partial(loss, *pair, reduction="mean"), pred.device) for pair in pairs]
        if not (kernels := [launch for launch in launches if launch]):  # the loss fell back to the CPU
            return {}
        sources = [pred.new_zeros(moved // 8) for _ in range(copies)]
        works = {
            KERNEL: _captured(lambda i: kernels[i](), copies),
            COPY: _captured(lambda i: sources[i].clone(), copies),
        }
        samples = interleave(works, seconds, str(pred.device))
    return {
        name: Samples([s / copies for s in found.seconds], found.calls * copies)
        for name, found in samples.items()
    }
