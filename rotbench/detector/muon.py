"""Muon (Jordan et al. 2024) for a network's filters, and AdamW for the rest.

PyTorch's own Muon takes only matrices, and works in bfloat16, which most CPUs are slow at.
"""

import math

import torch
from torch import Tensor, nn

_MOMENTUM = 0.9


def orthogonalised(matrix: Tensor) -> Tensor:
    """The same singular vectors, with the singular values brought near 1 by Newton-Schulz steps."""
    if len(matrix) > matrix.shape[1]:  # the smaller Gram matrix is cheaper
        return orthogonalised(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(4):
        gram = matrix @ matrix.T
        matrix = matrix.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445)
    return matrix


class Muon(torch.optim.AdamW):
    def __init__(self, parameters: list[nn.Parameter], lr: float) -> None:
        filters, rest = ([p for p in parameters if (p.ndim == 4) == wanted] for wanted in (True, False))
        super().__init__([{"params": filters}, {"params": rest}], lr, weight_decay=1e-2, fused=True)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        group = self.param_groups[0]
        for weight in group["params"]:
            # AdamW passes over a parameter with no gradient, and expects a "step" in every state.
            grad, weight.grad, state = weight.grad, None, self.state[weight]
            if not state:
                state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
            ahead = grad.lerp(state["momentum"].lerp_(grad, 1 - _MOMENTUM), _MOMENTUM).permute(0, 2, 3, 1)
            update = orthogonalised(ahead.flatten(1))
            size = 0.2 * math.sqrt(max(update.shape))  # as large as AdamW's steps
            weight.sub_(update.reshape(ahead.shape).permute(0, 3, 1, 2), alpha=group["lr"] * size)
        super().step()
