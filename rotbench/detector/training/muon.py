"""Muon (Jordan et al. 2024) for a network's filters, and AdamW for the rest.

PyTorch's own Muon takes only matrices, and works in bfloat16, which most CPUs are slow at.
"""

import math
from collections import defaultdict

import torch
from torch import Tensor, nn

_MOMENTUM = 0.9
_STEPS = 4


def orthogonalised(matrices: Tensor) -> Tensor:
    """Bring the singular values of (B, M, N) matrices near 1 by Newton-Schulz steps.

    Each step multiplies a matrix by a polynomial of its Gram matrix. The steps are taken on the small Gram
    matrices alone, and their product is applied to the wide matrices once.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    matrices = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-7)

    def polynomial(gram: Tensor) -> Tensor:
        factor = gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315)
        factor.diagonal(dim1=1, dim2=2).add_(3.4445)
        return factor

    gram = matrices @ matrices.mT
    product = factor = polynomial(gram)
    for _ in range(_STEPS - 1):
        gram = factor @ gram @ factor
        factor = polynomial(gram)
        product = factor @ product
    return product @ matrices


class Muon(torch.optim.AdamW):
    def __init__(self, parameters: list[nn.Parameter], lr: float) -> None:
        filters, rest = ([p for p in parameters if (p.ndim == 4) == wanted] for wanted in (True, False))
        super().__init__([{"params": filters}, {"params": rest}], lr, weight_decay=1e-2, fused=True)

    def _direction(self, weight: Tensor) -> Tensor:
        """Update a filter's Nesterov momentum, and return it with the channels last."""
        assert weight.grad is not None
        # AdamW passes over a parameter with no gradient, and expects a "step" in every state.
        grad, weight.grad, state = weight.grad, None, self.state[weight]
        if not state:
            state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
        return grad.lerp_(state["momentum"].lerp_(grad, 1 - _MOMENTUM), _MOMENTUM).permute(0, 2, 3, 1)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        group, by_shape = self.param_groups[0], defaultdict(list)
        for weight in group["params"]:
            by_shape[weight.shape].append(weight)
        for weights in by_shape.values():
            directions = torch.stack([self._direction(weight) for weight in weights])
            updates = orthogonalised(directions.flatten(2))
            size = 0.2 * math.sqrt(max(updates.shape[1:]))  # as large as AdamW's steps
            for weight, update in zip(weights, updates.reshape(directions.shape), strict=True):
                weight.sub_(update.permute(0, 3, 1, 2), alpha=group["lr"] * size)
        super().step()
