"""The path that every loss takes from its public function to a kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rotloss import backends, tensors
from rotloss.arguments import choice
from rotloss.autograd import describe, eager, evaluate, trace
from rotloss.formula.kernel import Formula, Kernel
from rotloss.formula.op import DType
from rotloss.formula.tracing import tracer
from rotloss.formula.tracing.inline import inlined, weigh_in_trace, weighted_parts
from rotloss.formula.tracing.traced import Traced

_DESCRIBE: Any = object()  # as a backend, it makes a loss return its kernel and not run it


def run_loss(
    formula: Formula | Traced,
    numbers: tuple[float, ...],
    options: tuple[Any, ...],
    pred: Tensor,
    target: Tensor,
    anchor: Tensor | None,
    weight: Tensor | None,
    reduction: str,
    avg_factor: float | Tensor | None,
    backend: str | None,
    widths: tuple[int, ...] = (5,),
    names: tuple[str, str] = ("pred", "target"),
) -> Tensor:
    """`numbers` reach the kernel as arguments; each set of `options` is compiled apart."""
    tensors.check_pair(names, pred, target, widths)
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

    if backend is _DESCRIBE:
        return describe(formula, numbers, options, pred, target, anchor)  # type: ignore[return-value]
    traced = tensors.is_traced()
    if traced and (following := tracer.active()):
        assert not isinstance(formula, Traced)
        name = f"rotloss's {formula.__name__}"
        parts = []
        for part, part_weight in weighted_parts(formula, pred, weight):
            values = following.call(name, partial(inlined, part, options), numbers, pred, target, anchor)
            parts.append(weigh_in_trace(name, values, part_weight, reduction))
        return sum(parts[1:], parts[0])

    backend = backends.choose(backend, pred)
    home = None
    if backend == "cpu" and not pred.is_cpu:
        home, pred, target = pred.device, pred.cpu(), target.cpu()
        anchor, weight = (x if x is None else x.cpu() for x in (anchor, weight))

    with_gradient = pred.requires_grad and torch.is_grad_enabled()
    arguments = (formula, numbers, options, pred, target, anchor, weight, divisor, backend)
    if traced:
        out = trace(*arguments, with_gradient)
    elif with_gradient:
        out = eager(pred, arguments)
    else:
        out = evaluate(*arguments, False)[0]
    return out if home is None else out.to(home)


def kernel_of(
    loss: Callable[..., Any], dtype: DType, widths: tuple[int, int] = (5, 5), /, **parameters: Any
) -> tuple[Kernel, tuple[float, ...]]:
    """The description of a loss, ours or fused, that every launcher works from, and the numbers to launch."""
    pred, target = (torch.empty(0, width, dtype=getattr(torch, dtype), device="cpu") for width in widths)
    return loss(pred, target, backend=_DESCRIBE, **parameters)
