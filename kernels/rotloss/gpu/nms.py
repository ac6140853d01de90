"""The launcher for greedy suppression: a slab of boxes at a time, so that memory stays bounded."""

import torch
from torch import Tensor

from rotloss.formula.kernel import Kernel
from rotloss.gpu import pairwise

SLAB = 4096  # its square, in float64, is 128 MiB


def launch(kernel: Kernel, ranked: Tensor, ranked_groups: Tensor | None, threshold: float) -> Tensor:
    """Which of some float64 boxes, best first, are kept."""

    def clashes(winners: Tensor, losers: Tensor) -> Tensor:
        above = pairwise.launch(kernel, (), ranked[winners], ranked[losers]) > threshold
        return (
            above
            if ranked_groups is None
            else above & (ranked_groups[winners, None] == ranked_groups[losers])
        )

    kept = torch.zeros(len(ranked), dtype=torch.bool, device=ranked.device)
    waiting = torch.arange(len(ranked), device=ranked.device)
    while len(waiting):
        slab, waiting = waiting[:SLAB], waiting[SLAB:]
        among = clashes(slab, slab).triu_(1)
        # Each round settles at least one more box, and in practice a few rounds settle all.
        alive = ~among.any(0)
        while not torch.equal(alive, after := ~(among & alive[:, None]).any(0)):
            alive = after
        winners = slab[alive]
        kept[winners] = True
        if len(waiting):
            waiting = waiting[~torch.cat([clashes(winners, rest).any(0) for rest in waiting.split(SLAB)])]
    return kept
