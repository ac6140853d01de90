"""Checking that a function's totals stay the same when the axes that number the pairs are merged into one.

`x[..., :2]` and `x.sum(-1)` mean the same on shapes (B, N, 5) and (B * N, 5), but `x[:, :2]` and `x.sum(1)`
do not.
"""

import math

import torch

from rotloss import torch_internals
from rotloss.fusing.replay import Run
from rotloss.fusing.samples import Samples
from rotloss.fusing.tracing import Split


def has_same_totals(split: Split, run: Run, pair_axes: int) -> bool:
    """Run a tape in PyTorch on sample pairs, with one axis for them and with several, and compare."""
    shape = (*[2] * (pair_axes - 1), 3)
    samples = Samples(math.prod(shape))
    totals = [i for i in split.results if split.metas[i].axis is None]
    with torch_internals.plain_pytorch():
        merged = [samples.sample_of(step, run.inputs[step.input]) for step in split.inputs]
        pairs = zip(merged, split.inputs, strict=True)
        unmerged = [x.unflatten(0, shape) if step.has_size else x for x, step in pairs]
        counts: dict[int | None, int] = {None: samples.pairs}
        try:
            expected = Run(unmerged, run.numbers, counts, True).evaluate(split.steps, split.metas, totals)
            got = Run(merged, run.numbers, counts).evaluate(split.steps, split.metas, totals)
        except (RuntimeError, IndexError, ValueError):
            return False
    return all(
        a.shape == b.shape and torch.allclose(a, b, rtol=1e-4, atol=0, equal_nan=True)
        for a, b in zip(got, expected, strict=True)
    )
