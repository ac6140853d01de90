"""The kernel alone on a GPU: replayed from a CUDA graph, on inputs that rotate past the cache."""

from collections.abc import Callable

import torch
from torch import Tensor

from rotbench.losses.under_test import LossUnderTest
from rotbench.timing.clock import Samples, interleave
from rotbench.timing.inputs import Inputs

KERNEL, COPY = "kernel", "copy"
_MOST_COPIES = 256


def _captured(step: Callable[[int], Tensor], copies: int) -> Callable[[], object]:
    step(0)  # compile before capturing
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = [step(i) for i in range(copies)]  # kept, so that the outputs rotate too

    def replay() -> list[Tensor]:
        graph.replay()
        return outputs

    replay()
    return replay


def time_kernel(loss: LossUnderTest, inputs: Inputs, seconds: float) -> dict[str, Samples]:
    """Seconds per launch: of the mean and its gradient, and of a device copy that moves as many bytes."""
    pred, target = inputs[:2]
    moved = 3 * pred.nbytes  # two boxes in, and a gradient out
    with torch.cuda.device(pred.device):
        cache = torch.cuda.get_device_properties(pred.device).L2_cache_size
        copies = min(_MOST_COPIES, 2 * cache // moved + 2)
        pairs = [(pred.detach().clone().requires_grad_(), target.clone()) for _ in range(copies)]
        sources = [pred.new_zeros(moved // 8) for _ in range(copies)]
        works = {
            KERNEL: _captured(lambda i: loss.mean(*pairs[i]), copies),
            COPY: _captured(lambda i: sources[i].clone(), copies),
        }
        samples = interleave(works, seconds, str(pred.device))
    return {
        name: Samples([s / copies for s in found.seconds], found.calls * copies)
        for name, found in samples.items()
    }
