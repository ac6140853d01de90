"""Running a loss on NumPy boxes: batches in, values and gradients out."""

import hashlib
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from rotbench.boxes.families import FAMILIES, PLACEMENTS, STRICT_FAMILIES, Boxes, family
from rotbench.checks.findings import Kind
from rotbench.checks.records import Finding, Settings
from rotbench.errors import describe_exception, needs_gpu_driver
from rotbench.losses.calling import NotPerPair, differentiate
from rotbench.losses.loss import Loss
from rotbench.losses.source import users_line


class Batch(NamedTuple):
    pred: Boxes
    target: Boxes
    family: NDArray[np.str_]
    anchor: Boxes | None = None
    held: Boxes | None = None  # of nudged pairs: the predictions that they were nudged from

    @staticmethod
    def of(pred: Boxes, target: Boxes, name: str = "ordinary") -> "Batch":
        return Batch(pred, target, np.full(len(pred), name))

    def take(self, rows: NDArray | slice) -> "Batch":
        anchor, held = (None if boxes is None else boxes[rows] for boxes in (self.anchor, self.held))
        return Batch(self.pred[rows], self.target[rows], self.family[rows], anchor, held)

    def astype(self, dtype: DTypeLike) -> "Batch":
        anchor = None if self.anchor is None else self.anchor.astype(dtype)
        return Batch(self.pred.astype(dtype), self.target.astype(dtype), self.family, anchor, self.held)

    def failure(self, row: int, kind: Kind, expected: str = "", got: str = "", **fields: Any) -> Finding:
        def shortest(boxes: Boxes) -> list[float]:
            return [float(str(number)) + 0 for number in boxes[row]]  # as few digits as its dtype needs

        anchor = None if self.anchor is None else shortest(self.anchor)
        boxes = shortest(self.pred), shortest(self.target), anchor
        return Finding(kind, expected, got, *boxes, dtype=self.pred.dtype.name, **fields)


class Outcome(NamedTuple):
    value: NDArray[np.float64]
    gradient: NDArray[np.float64] | None

    def take(self, rows: NDArray | slice) -> "Outcome":
        return Outcome(self.value[rows], None if self.gradient is None else self.gradient[rows])

    @staticmethod
    def joined(parts: list["Outcome"], width: int) -> "Outcome":
        value = np.concatenate([part.value for part in parts])
        if all(part.gradient is None for part in parts):
            return Outcome(value, None)
        # A loss may return a constant for a part in which nothing overlaps.
        gradients = [np.zeros((len(x.value), width)) if x.gradient is None else x.gradient for x in parts]
        return Outcome(value, np.concatenate(gradients))


Evaluate = Callable[[Batch], Outcome]


class LossRaised(Exception):
    def __init__(self, failure: Finding, together: bool) -> None:
        super().__init__(failure.got)
        self.failure = failure
        self.together = together  # only on several pairs at once, so no single one is to blame


class OutOfBounds(Exception):
    """A Triton kernel was about to access memory outside its tensors."""

    def __init__(self, action: str, detail: str, line: str) -> None:
        super().__init__(f"bad {action} at {line}: {detail}")
        cure = "Give it a mask, such as rows < count, and make sure that the strides are those of the tensor."
        self.finding = Finding(Kind.OUT_OF_BOUNDS, got=detail, subject=action, where=line, cure=cure)


def _causes(error: BaseException) -> list[BaseException]:
    """Return the chain of exceptions, innermost first. Triton's interpreter wraps one at each call."""
    chain = [error]
    while (cause := chain[0].__cause__) and cause not in chain:
        chain.insert(0, cause)
    return chain


def raised_at(error: BaseException) -> str:
    """Return the user's line."""
    for cause in _causes(error):
        frames = traceback.extract_tb(cause.__traceback__)
        if line := users_line((frame.filename, frame.lineno or 0) for frame in reversed(frames)):
            return f"raised at {line}"
    return ""


def finding_of(error: BaseException) -> Finding:
    """Describe an exception from a loss."""
    if isinstance(cause := _causes(error)[0], OutOfBounds):
        return cause.finding
    if isinstance(error, NotPerPair):
        return Finding(Kind.WRONG_SHAPE, "one value per pair", str(error))
    kind = Kind.NEEDS_GPU if needs_gpu_driver(str(error)) else Kind.RAISED
    return Finding(kind, "a value", describe_exception(error), where=raised_at(error))


def aspect_limit(loss: Loss) -> float:
    """Return the largest aspect ratio to test. A grid of pixels cannot resolve very thin boxes."""
    return 100 if loss.tsize else 1000


def draw(loss: Loss, settings: Settings, dtype: DTypeLike) -> Batch:
    """Draw pairs from every family. A loss on a grid of pixels gets fewer, because its reference is slow."""
    count = (
        min(settings.pairs, max(4, settings.pairs * 500 // loss.tsize**2)) if loss.tsize else settings.pairs
    )
    names = (*FAMILIES, *STRICT_FAMILIES) if loss.has_reference else FAMILIES
    if settings.targets is not None:
        names = tuple(PLACEMENTS)
    names = tuple(name for name in names if name not in settings.waived)
    parts = [
        family(name, count, settings.seed, dtype, aspect_limit(loss), settings.targets) for name in names
    ]
    pred, target = (np.concatenate(side) for side in zip(*parts, strict=True))
    return Batch(pred, target, np.repeat(names, count))


def array(tensor: Tensor) -> NDArray[np.float64]:
    return tensor.detach().to("cpu", torch.float64).numpy()


def evaluator(
    function: Callable[..., Tensor],
    device: str = "cpu",
    gradient: bool = True,
    rows: int = 8192,
    holds: bool = False,
) -> Evaluate:
    """Wrap `function(pred, target, anchor)` so that it gets copies of a batch, `rows` pairs at a time.

    An exception becomes `LossRaised`, which names the pair that causes it. If `holds` is true, the function
    also gets the batch's `held` boxes.
    """

    def once(batch: Batch) -> Outcome:
        pred, target, anchor = (
            x if x is None else torch.tensor(x, device=device) for x in (*batch[:2], batch.anchor)
        )
        assert pred is not None
        with torch.inference_mode(False), torch.set_grad_enabled(gradient):
            held = {"held": torch.tensor(batch.held)} if holds and batch.held is not None else {}

            def of(boxes: Tensor) -> Tensor:
                return function(boxes, target, anchor, **held)

            value, found = differentiate(of, pred) if gradient else (of(pred), None)
        return Outcome(array(value), None if found is None else array(found))

    def blame(batch: Batch, error: BaseException) -> LossRaised:
        middle = len(batch.pred) // 2
        for half in (batch.take(slice(middle)), batch.take(slice(middle, None))) if middle else ():
            try:
                once(half)
            except (Exception, SystemExit) as again:
                if type(again) is type(error):
                    return blame(half, again)
        failure = finding_of(error)
        if failure.kind is not Kind.OUT_OF_BOUNDS:  # which does not depend on the boxes
            pair = batch.failure(0, failure.kind)
            failure = replace(failure, pred=pair.pred, target=pair.target, anchor=pair.anchor)
        if middle and failure.kind is Kind.RAISED:
            failure.hint = f"It raises only on pairs together; this is the first of {len(batch.pred)}."
        failure.families = {str(batch.family[0]): 1}
        return LossRaised(failure, together=bool(middle))

    def evaluate(batch: Batch) -> Outcome:
        parts = []
        for start in range(0, len(batch.pred), rows):
            part = batch.take(slice(start, start + rows))
            try:
                parts.append(once(part))
            except (Exception, SystemExit) as error:
                raise blame(part, error) from error
        return Outcome.joined(parts, batch.pred.shape[1])

    return evaluate


def remembered(
    evaluate: Evaluate, outcomes: dict[Any, Outcome] | None = None, name: object = None
) -> Evaluate:
    """Evaluate each batch only once. Functions with different names can share one table of `outcomes`."""
    known = {} if outcomes is None else outcomes

    def once(batch: Batch) -> Outcome:
        arrays = (batch.pred, batch.target, batch.anchor, batch.held)
        key = name, *(None if x is None else hashlib.sha1(x.tobytes()).digest() for x in arrays)
        if key not in known:
            known[key] = evaluate(batch)
        return known[key]

    return once


@lru_cache(maxsize=1)
def shared_outcomes(subject: object) -> dict[Any, Outcome]:
    """Return the table of a reference's results, which is kept while its backends are checked in turn."""
    return {}


def reference_rows(loss: Loss) -> int:
    """Return the reference's batch size. The masks of a pixel grid should fit in the processor's cache."""
    return max(1, 2**17 // loss.tsize**2) if loss.tsize else 8192


def reference(loss: Loss) -> Evaluate:
    """Return the reference in float64, differentiated by autograd."""
    # A grid that followed a nudge would keep a row of pixels on the very kink that the nudge is to cross.
    evaluate = evaluator(
        lambda p, t, a, **held: loss.reference(p, t, anchor=a, xp=torch, **held),
        rows=reference_rows(loss),
        holds=bool(loss.tsize),
    )
    evaluate = remembered(evaluate, shared_outcomes(loss.spec))
    return lambda batch: evaluate(batch.astype(np.float64))


def implementation(loss: Loss, backend: str | None = None, gradient: bool = True) -> Evaluate:
    """Return the plain call. Each call starts from the loss's original state."""

    def plain(pred: Tensor, target: Tensor, anchor: Tensor | None) -> Tensor:
        loss.reset()
        return loss(pred, target, anchor, backend=backend)

    rows = 2**20 if loss.has_kernels else 1024  # a user's function may need megabytes per pair
    return evaluator(plain, loss.device, gradient, rows)


def by_family(evaluate: Evaluate) -> Evaluate:
    """Give each family calls of its own, so that a NaN which spreads through a batch stays in its family."""

    def apart(batch: Batch) -> Outcome:
        rows = [np.flatnonzero(batch.family == name) for name in dict.fromkeys(batch.family)]
        outcome = Outcome.joined([evaluate(batch.take(part)) for part in rows], batch.pred.shape[1])
        return outcome.take(np.argsort(np.concatenate(rows)))

    return apart
