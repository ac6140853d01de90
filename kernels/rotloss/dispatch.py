"""The path that every loss takes from its public function to a kernel."""

import torch
from torch import Tensor

from rotloss import backends, tensors
from rotloss.arguments import choice
from rotloss.autograd import Eager, evaluate, trace
from rotloss.formula.kernel import Formula


def run_loss(
    formula: Formula,
    numbers: tuple[float, ...],
    options: tuple[str | bool, ...],
    pred: Tensor,
    target: Tensor,
    anchor: Tensor | None,
    weight: Tensor | None,
    reduction: str,
    avg_factor: float | Tensor | None,
    backend: str | None,
    corners: bool = False,
    names: tuple[str, str] = ("pred", "target"),
) -> Tensor:
    """`numbers` reach the kernel as arguments; each set of `options` is compiled apart."""
    widths = (5, 8) if corners else (5,)
    tensors.check_boxes(names[0], pred, widths)
    tensors.check_partner(names[1], target, widths, names[0], pred)
    if anchor is not None:
        tensors.check_partner("anchor", anchor, (5,), "pred", pred)
    if weight is not None:
        tensors.check_weight(weight, pred)
    if avg_factor is not None:
        tensors.check_avg_factor(avg_factor, reduction, pred)
    tensors.refuse_tangents(pred, target, anchor, weight, avg_factor)
    divisor: float | Tensor | None
    if reduction == "mean":
        divisor = pred.numel() // pred.shape[-1] if avg_factor is None else avg_factor
    else:
        divisor = 1 if choice("reduction", reduction, ("none", "mean", "sum")) == "sum" else None

    backend = backends.choose(backend, pred)
    home = None
    if backend == "cpu" and not pred.is_cpu:
        home, pred, target = pred.device, pred.cpu(), target.cpu()
        anchor, weight = (x if x is None else x.cpu() for x in (anchor, weight))

    gradient = pred.requires_grad and torch.is_grad_enabled()
    arguments = (formula, numbers, options, pred, target, anchor, weight, divisor, backend)
    if tensors.is_traced():
        out = trace(*arguments, gradient)
    elif gradient:
        out = Eager.apply(pred, arguments)
    else:
        out = evaluate(*arguments, False)[0]
    return out if home is None else out.to(home)
