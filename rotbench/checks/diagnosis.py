"""Find where a user's loss goes wrong, and the usual cure, by watching each operation on a failing pair."""

import re
import traceback
import warnings
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rotbench.boxes.families import DEGENERATE, Boxes, family
from rotbench.checks.findings import Finding, Kind, Quantity
from rotbench.losses.calling import differentiate
from rotbench.losses.loss import Loss
from rotbench.losses.source import users_line
from rotloss.torch_internals import TorchDispatchMode, current_autograd_node, tree_leaves

_ROOTS = ("sqrt", "rsqrt", "pow", "norm", "linalg_vector_norm", "hypot")
_PRODUCTS = ("mul", "pow", "bmm", "mm", "prod")
_DETERMINANTS = ("linalg_det", "linalg_inv_ex", "linalg_slogdet", "linalg_solve_ex")
_WITH_EPSILON = ("add", "clamp", "clamp_min")
_CURES = {
    "root": "A square root has an infinite gradient at 0 and is NaN below 0. Mask its input, "
    "as in torch.where(x > 0, x.where(x > 0, 1).sqrt(), 0). Clamping its result does not help.",
    "determinant": "A determinant such as a*d - b*c rounds to 0 or below for thin boxes. Compute it from "
    "the sides instead (a box's covariance has the determinant (w*h/4)**2), or use float64.",
    "epsilon": "This epsilon is too large for small boxes, such as those in normalised coordinates. "
    "Divide both boxes by the target's size first, or make the epsilon relative to that size.",
    "zero-sided": "A width or height is 0. Use w.abs().clamp(min=1e-7) before a division or a logarithm, "
    "or pass --waive zero-sided if your boxes never have a side of 0.",
    "negative side": "A predicted width or height is negative. Use w.abs().clamp(min=1e-7) before a "
    "logarithm, or pass --waive 'negative side' if your model cannot predict a negative side.",
    "log": "A logarithm is infinite at 0 and NaN below 0. Clamp its input to a small positive number.",
    "div": "A divisor is 0, or so small that the quotient overflows. Clamp it to a small positive number.",
    "exp": "An exponential overflows above 88 in float32. Clamp its input, or use softplus or sigmoid.",
    "acos": "The gradients of acos and asin are infinite at -1 and 1. Use atan2(sine, cosine) instead.",
    "where": " A single torch.where does not help: the unused branch still gives 0 * inf in the gradient.",
}
_CURES |= {"log1p": _CURES["log"], "reciprocal": _CURES["div"], "asin": _CURES["acos"]}


class _Site(NamedTuple):
    operation: str
    line: str
    backward: bool = False

    def __str__(self) -> str:
        operation = f"the backward of {self.operation}" if self.backward else self.operation
        return f"{operation}, at {self.line}" if self.line else operation


@dataclass
class _History:
    """The operation that made a tensor, and what went wrong before it."""

    operation: str = ""
    nonfinite: _Site | None = None  # where its NaN or infinity began
    cancelled: _Site | None = None  # a determinant that it depends on, which lost its digits


def _site(operation: str) -> _Site:
    node: Any = current_autograd_node()
    if node is None or isinstance(node, torch.autograd.function.BackwardCFunction):  # or a backward of theirs
        return _Site(
            operation, users_line([(x.f_code.co_filename, n) for x, n in traceback.walk_stack(None)])
        )
    places = re.findall(r'File "(.+?)", line (\d+)', "".join(node.metadata.get("traceback_", ())))
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", re.sub(r"Backward\d*$", "", node.name())).lower()
    return _Site(name, users_line([(file, int(line)) for file, line in reversed(places)]), backward=True)


def _floats(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor) and x.is_floating_point() and x.numel()]


class _Watcher(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.histories: dict[int, _History] = {}  # by storage, which views and saved tensors share
        self.kept: list[Tensor] = []  # so that no storage's address is used twice
        self.epsilons: dict[_Site, float] = {}  # those that changed a number by 1% or more
        self.used_where = False

    def history(self, tensor: Tensor) -> _History:
        return self.histories.get(tensor.untyped_storage().data_ptr(), _History())

    def _cancels(self, operation: str, inputs: list[Tensor], out: Tensor) -> bool:
        limit = 1e4 * torch.finfo(out.dtype).eps
        if operation in _DETERMINANTS and inputs[0].shape[-1] == 2:
            diagonal, other = (x.diagonal(0, -1, -2).prod(-1) for x in (inputs[0], inputs[0].flip(-1)))
            return bool(((diagonal - other).abs() < limit * diagonal.abs()).any())
        of_products = len(inputs) == 2 and all(self.history(x).operation in _PRODUCTS for x in inputs)
        return operation == "sub" and of_products and bool((out.abs() < limit * inputs[0].abs()).any())

    def _note_epsilon(self, operation: str, tensor: Tensor, number: object) -> None:
        if (
            isinstance(number, float)
            and 0 < number <= 1e-2
            and ((tensor > 0) & (tensor < 100 * number)).any()
        ):
            self.epsilons[_site(operation)] = number

    def _note_output(
        self, operation: str, inputs: list[Tensor], out: Tensor, origin: _Site | None, forward: bool
    ) -> None:
        """Record the history of an output. `origin` is where a NaN or infinity among the inputs arose."""
        cancelled = next(filter(None, (self.history(x).cancelled for x in inputs)), None)
        if forward and not cancelled and inputs and self._cancels(operation, inputs, out):
            cancelled = _site(operation)
        history = _History(operation, None, cancelled)
        if "empty" in operation:  # whatever shows up in it later was written by a kernel
            history.nonfinite = _site("the kernel that fills the tensor created")._replace(backward=False)
        elif not out.isfinite().all():
            history.nonfinite = origin or _site(operation)
        self.histories[out.untyped_storage().data_ptr()] = history
        self.kept.append(out)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operation = func.overloadpacket.__name__.strip("_")
        inputs = _floats((args, kwargs))
        origin = next(
            filter(None, (self.history(x).nonfinite for x in inputs if not x.isfinite().all())), None
        )
        forward = current_autograd_node() is None
        self.used_where |= forward and operation == "where"
        if forward and operation in _WITH_EPSILON and inputs and len(args) > 1:
            self._note_epsilon(operation, inputs[0], args[1])
        result = func(*args, **kwargs or {})
        if not func.is_view:
            for out in _floats(result):
                self._note_output(operation, inputs, out, origin, forward)
        return result


def _watched(loss: Loss, pred: Boxes, target: Boxes, gradient: bool) -> tuple[_Watcher, Tensor]:
    """Run the loss under a watcher. Return the watcher, and the value or the gradient."""
    boxes, targets = torch.tensor(pred, device=loss.device), torch.tensor(target, device=loss.device)
    loss.reset()
    with (
        warnings.catch_warnings(action="ignore"),
        torch.autograd.detect_anomaly(check_nan=False),  # so that each node keeps its forward's stack
        torch.compiler.set_stance("force_eager"),
        torch.inference_mode(False),
        _Watcher() as watcher,
    ):
        out = differentiate(lambda p: loss(p, targets), boxes)[1] if gradient else loss(boxes, targets)
    assert out is not None
    return watcher, out


def _degenerate_cure(failure: Finding) -> str:
    """Return the cure if only one kind of degenerate box fails."""
    names = list(failure.families)
    return _CURES[names[0]] if len(names) == 1 and names[0] in DEGENERATE else ""


def _explain_nonfinite(failure: Finding, loss: Loss) -> None:
    pred, target = (np.array([box], failure.dtype) for box in (failure.pred, failure.target))
    watcher, out = _watched(loss, pred, target, failure.quantity is Quantity.GRADIENT)
    history = watcher.history(out)
    if out.isfinite().all() or not (site := history.nonfinite):
        return
    failure.where = f"first produced by {site}"
    flat = not (pred[:, 2:4].all() and target[:, 2:4].all())
    if cure := _degenerate_cure(failure):
        failure.cure = cure
    elif history.cancelled and not flat and (pred != target).any():
        failure.where += f"\nafter precision was lost in {history.cancelled}"
        failure.cure = _CURES["determinant"]
    else:
        failure.cure = _CURES.get("root" if site.operation in _ROOTS else site.operation, "")
    if site.backward and watcher.used_where:
        failure.cure = (failure.cure + _CURES["where"]).strip()


def _explain_inexact(failure: Finding, loss: Loss) -> None:
    """Look for each cause in its own family, since the reported pair may belong to another."""
    found = []
    if "tiny" in failure.families or (failure.kind, failure.subject) == (Kind.TRAIT_MISSING, "scale"):
        pred, target = family("tiny", 8, dtype="float32")
        zooms = (np.array([zoom] * 4 + [1], np.float32) for zoom in (1, 1e5))
        small, large = (_watched(loss, pred * x, target * x, False)[0].epsilons for x in zooms)
        sites = [f"the epsilon {size:g} in {site}" for site, size in small.items() if site not in large]
        found += [(site, _CURES["epsilon"]) for site in sites[:1]]
    if "thin" in failure.families:
        watcher, out = _watched(loss, *family("thin", 32, dtype="float32"), False)
        if site := watcher.history(out).cancelled:
            found.append((f"precision is lost in {site}", _CURES["determinant"]))
    failure.where, failure.cure = ("\n".join(parts[i] for parts in found) for i in (0, 1))


def diagnose(failure: Finding, loss: Loss) -> None:
    """Fill in `where` and `cure`, if the cause is a known one."""
    if failure.kind is Kind.NEEDS_GPU:
        failure.cure = "With no GPU, --backend triton runs a Triton kernel in the interpreter."
    elif loss.device == "cpu" and "is_cuda" in failure.where:
        failure.cure = "With no GPU, Triton's interpreter takes CPU tensors. Let your wrapper accept them."
    elif failure.is_exception:
        failure.cure = _degenerate_cure(failure) or failure.cure
    elif failure.kind in (Kind.NOT_FINITE, Kind.WRONG, Kind.TRAIT_MISSING):
        with suppress(Exception):  # a function that cannot run under watch still has its failure reported
            (_explain_nonfinite if failure.kind is Kind.NOT_FINITE else _explain_inexact)(failure, loss)
