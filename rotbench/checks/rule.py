"""The one rule by which every pair is judged.

An error may be a tolerance, plus 4 times the most that the float64 truth moves when one predicted
number is nudged by about its rounding. That covers kinks and ill-conditioned pairs, and no others.
The tolerance is relative to the pair's own result or, near zero, to the loss's typical one. So a loss
times any constant gets the same verdict.
"""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rotbench.boxes.families import DEGENERATE
from rotbench.checks.components import wrong_components
from rotbench.checks.evaluate import Batch, Evaluate, LossRaised, Outcome, aspect_limit
from rotbench.checks.findings import Finding, Kind, Quantity
from rotbench.checks.records import Check, Difference
from rotbench.losses.loss import Loss


class Tolerance(NamedTuple):
    value: float
    gradient: float
    nudge: float


TOLERANCES = {"float32": Tolerance(1e-4, 1e-3, 2.0**-22), "float64": Tolerance(1e-9, 1e-7, 1e-12)}
FAINT_OVERLAP = -math.log(1e-5)
# Given the true values: which pairs need only be finite, (N, 2) for value and gradient.
Exempt = Callable[[Batch, NDArray], NDArray[np.bool_]]
# Given the (N, 2) errors left to explain: the rounding errors that are the truth's own, perhaps infinite.
Noise = Callable[[Batch, NDArray[np.float64]], NDArray[np.float64]]


def scales(batch: Batch) -> NDArray[np.float64]:
    """Return the natural scale of each predicted number. A gradient times these has no units."""
    pred, target, *_ = batch.astype(np.float64)
    if pred.shape[1] == 8:
        return np.repeat(np.ptp(target.reshape(-1, 4, 2), axis=1).max(1, keepdims=True), 8, axis=1)
    if pred.shape[1] == 7:  # (cx, cy, cz, w, h, depth, θ)
        flat = scales(Batch.of(np.delete(pred, [2, 5], axis=1), np.delete(target, [2, 5], axis=1)))
        return np.insert(flat, [2, 4], abs(np.column_stack([target[:, 5], pred[:, 5]])), axis=1)
    short, long = np.sort(abs(target[:, 2:4]), axis=1).T
    slender = np.divide(short, long, out=np.ones(len(short)), where=long > 0)
    return np.column_stack([short, short, abs(pred[:, 2:4]), slender])


def norm(gradient: NDArray, scale: NDArray) -> NDArray[np.float64]:
    with np.errstate(invalid="ignore", over="ignore"):
        return np.linalg.norm(gradient * scale, axis=-1)


class Typical(NamedTuple):
    """The usual size of a loss's value, and of its gradient without units."""

    value: float = 1.0
    gradient: float = 1.0
    tiny: float = 1.0  # both are this much smaller on tiny boxes, if the loss is measured in pixels

    @staticmethod
    def of(outcome: Outcome, batch: Batch) -> "Typical":
        """Take the medians over the batch's ordinary pairs, or over all pairs if it has none."""
        ordinary = batch.family == "ordinary"
        usual = ordinary | ~ordinary.any()

        def median(sizes: NDArray, otherwise: float, rows: NDArray = usual) -> float:
            sizes = sizes[rows & np.isfinite(sizes) & (sizes > 0)]
            return float(np.median(sizes)) if len(sizes) else otherwise

        value = median(abs(outcome.value), 1.0)
        gradient = value if outcome.gradient is None else median(norm(outcome.gradient, scales(batch)), value)
        # Terms in pixels vanish on tiny boxes, which is where an error in a small angle term shows.
        tiny = median(abs(outcome.value), value, batch.family == "tiny") / value
        return Typical(value, gradient, min(1.0, max(0.01, tiny)))


def errors(got: Outcome, expected: Outcome, batch: Batch) -> NDArray[np.float64]:
    """Return the (N, 2) differences of the values, and of the gradients without units."""
    found = np.zeros((len(batch.pred), 2))
    with np.errstate(invalid="ignore", over="ignore"):
        found[:, 0] = abs(got.value - expected.value)
        if got.gradient is not None and expected.gradient is not None:
            found[:, 1] = norm(got.gradient - expected.gradient, scales(batch))
    return found


def magnitudes(expected: Outcome, batch: Batch, typical: Typical) -> NDArray[np.float64]:
    """Return the (N, 2) sizes to which the errors are relative."""
    gradient = 0.0 if expected.gradient is None else norm(expected.gradient, scales(batch))
    floors = np.outer(
        np.where(batch.family == "tiny", typical.tiny, 1), [typical.value, 0.01 * typical.gradient]
    )
    return np.fmax(floors, np.column_stack(np.broadcast_arrays(abs(expected.value), gradient)))


def allowances(
    expected: Outcome, batch: Batch, tolerance: Tolerance, typical: Typical
) -> NDArray[np.float64]:
    """Return the (N, 2) errors that are allowed before any nudge."""
    return magnitudes(expected, batch, typical) * tolerance[:2]


def centred(batch: Batch) -> Batch:
    """Move each pair so that its target is at the origin."""
    width = batch.target.shape[1]
    origin = np.tile(batch.target[:, :2], 4) if width == 8 else batch.target * (np.arange(width) < width // 2)
    return batch._replace(pred=batch.pred - origin, target=batch.target - origin)


def movement(truth: Evaluate, batch: Batch, nudge: float, centre: bool = True) -> NDArray[np.float64]:
    """Return the (N, 2) largest changes of the value and the gradient under the nudges."""
    batch = batch.astype(np.float64)
    pred, target, *_ = batch = centred(batch) if centre else batch
    count, width = pred.shape
    if width == 8:
        sizes = np.repeat(abs(np.hstack([pred, target])).max(1, keepdims=True), 8, axis=1)
    else:
        axes = width // 2  # a centre and sides along two or three, then the angle
        extent = abs(np.hstack([pred[:, :-1], target[:, axes:-1]])).max(1)
        turn = np.maximum(1, abs(pred[:, -1] - target[:, -1]))
        sizes = np.column_stack([*[extent] * axes, pred[:, axes:-1], turn])
    steps = np.vstack([np.zeros(width), np.eye(width), -np.eye(width)])[:, None] * sizes * nudge
    moved = batch._replace(held=pred).take(np.tile(np.arange(count), len(steps)))
    moved = moved._replace(pred=(pred + steps).reshape(-1, width))
    value, gradient = truth(moved)
    value = value.reshape(-1, count)
    gradient = np.zeros(steps.shape) if gradient is None else gradient.reshape(steps.shape)
    with np.errstate(invalid="ignore"):
        moves = np.stack([abs(value - value[0]), norm(gradient - gradient[0], scales(batch))], axis=-1)
    return np.fmax.reduce(moves, axis=0)


def exemption(loss: Loss, own_reference: bool = False) -> Exempt:
    """Return a function that marks the pairs that only have to be finite.

    They have a side of 0, an extreme aspect ratio, or the logarithm of almost no overlap. A built-in kernel
    and its `own_reference` follow the same rules for these pairs, so more of them are compared.
    """

    def exempt(batch: Batch, value: NDArray) -> NDArray[np.bool_]:
        if batch.pred.shape[1] == 8:
            return np.zeros((len(value), 2), bool)
        sides = np.sort(abs(np.stack([batch.pred[:, 2:4], batch.target[:, 2:4]])))
        thin = (sides[..., 0] * (aspect_limit(loss) * 1.001) <= sides[..., 1]).any(0)
        faint, touching = value > FAINT_OVERLAP, batch.family == "shared edge"
        if loss.on_log_iou is not None:
            faint = steep = faint & loss.on_log_iou
        else:  # where boxes just touch, a user's logarithm or root of IoU has no digits to compare
            faint, steep = faint & touching, touching
        values, gradients = thin | faint, thin | steep | (batch.family == "any numbers")
        if own_reference:
            apart = batch.family == "disjoint"
            values = faint & ~apart
            if loss.on_exact_iou:  # it has no floor for a side, so a sliver's overlap has no digits
                values |= thin & (batch.family != "zero-sided")
            # In float32, the small components of a collapsed box's gradient cancel.
            gradients &= ~(apart & ~thin) & ~(
                (batch.family == "zero-sided") & (batch.pred.dtype == np.float64)
            )
        return np.column_stack([values, gradients]) | bool(loss.tsize and loss.parameters["k"] > 100)

    return exempt


class _Verdicts(NamedTuple):
    got: Outcome
    expected: Outcome
    shares: NDArray[np.float64]  # (N, 2): the error of value and of gradient, over what is allowed
    nudged: NDArray[np.bool_]
    absolute: NDArray[np.float64]  # (N, 2): the errors
    relative: NDArray[np.float64]
    allowed: NDArray[np.float64]  # (N, 2): the absolute errors that would pass
    typical: Typical


def finite(outcome: Outcome) -> NDArray[np.bool_]:
    """Return (N, 2) flags that say whether the value and the gradient are finite."""
    gradient = np.zeros((len(outcome.value), 1)) if outcome.gradient is None else outcome.gradient
    return np.column_stack([np.isfinite(outcome.value), np.isfinite(gradient).all(1)])


def _judge(
    tested: Evaluate,
    truth: Evaluate,
    batch: Batch,
    tolerance: Tolerance,
    exempt: Exempt,
    typical: Typical | None,
    noise: Noise | None,
) -> _Verdicts:
    got, expected = tested(batch), truth(batch)
    typical = typical or Typical.of(expected, batch)
    absolute, allowed = errors(got, expected, batch), allowances(expected, batch, tolerance, typical)
    # Where the truth is itself not finite there is nothing to compare with; finiteness is checked apart.
    compared = finite(expected)
    absolute[exempt(batch, expected.value) | ~compared] = 0
    absolute[compared & ~finite(got)] = np.inf
    with np.errstate(invalid="ignore", over="ignore"):
        relative = absolute / magnitudes(expected, batch, typical)
        over = np.asarray((absolute > allowed).any(1))
        # Nudges cost eleven evaluations, so only the pairs that could be the worst get them.
        close = np.asarray((absolute > allowed / 4).any(1))
        if close.any():
            allowed[close] += 4 * np.nan_to_num(movement(truth, batch.take(close), tolerance.nudge))
        excused = np.zeros_like(compared)
        if noise and (left := np.asarray((absolute > allowed).any(1))).any():
            rounding = noise(batch.take(left), (absolute - allowed)[left])
            allowed[left], excused[left] = allowed[left] + rounding, np.isinf(rounding)
        shares = np.nan_to_num(absolute / allowed, nan=np.inf, posinf=np.inf)
        shares[excused | (absolute == 0)] = 0
    return _Verdicts(got, expected, shares, over & (shares <= 1).all(1), absolute, relative, allowed, typical)


def error_shares(tested: Evaluate, truth: Evaluate, batch: Batch, exempt: Exempt) -> NDArray[np.float64]:
    """Return each pair's error as a share of what it is allowed."""
    return _judge(tested, truth, batch, TOLERANCES[batch.pred.dtype.name], exempt, None, None).shares.max(1)


def smallest(batch: Batch, failed: NDArray[np.bool_], fails: Callable[[Batch], NDArray[np.bool_]]) -> Batch:
    """Return the failing pair with the smallest numbers, centred and rounded as long as it still fails."""
    rows = np.flatnonzero(failed)
    ordinary = rows[batch.family[rows] == "ordinary"]
    rows = ordinary if len(ordinary) else rows
    pair = batch.take(rows[[abs(np.hstack([batch.pred[rows], batch.target[rows]])).max(1).argmin()]])
    for digits in (1, 2, 3, 5):
        for start in (centred(pair), pair):
            simpler = start._replace(pred=start.pred.round(digits), target=start.target.round(digits))
            with suppress(LossRaised):
                if (np.sign(simpler.pred[:, 2:4]) == np.sign(pair.pred[:, 2:4])).all() and fails(simpler)[0]:
                    return simpler
    return pair


def written(numbers: NDArray | None) -> str:
    assert numbers is not None
    text = ", ".join(f"{number:.9g}" for number in np.ravel(numbers))
    return f"[{text}]" if np.ndim(numbers) > 1 else text


def counted(failure: Finding, batch: Batch, failed: NDArray[np.bool_]) -> Finding:
    failure.families, failure.pairs = dict(Counter(batch.family[failed].tolist())), len(failed)
    return failure


def components(
    got: NDArray | None, expected: NDArray | None, batch: Batch, failed: NDArray[np.bool_]
) -> dict[str, float | None]:
    """Name the components in which the failing pairs' gradients differ."""
    if got is None or expected is None:
        return {}
    with np.errstate(invalid="ignore", over="ignore"):
        return wrong_components(*((gradient * scales(batch))[failed] for gradient in (got, expected)))


def _mismatch(
    column: Quantity, batch: Batch, verdicts: _Verdicts, judge: Callable[[Batch], _Verdicts]
) -> Finding:
    """Describe the wrong value or gradient, on the smallest pair that has it."""
    failed = verdicts.shares[:, column] > 1
    pair = smallest(batch, failed, lambda pair: judge(pair).shares[:, column] > 1)
    shown, rows = judge(pair), np.array([0])
    if not (alone := shown.shares[0, column] > 1):
        pair, shown, rows = batch, verdicts, np.flatnonzero(failed)[:1]
    expected, got = (written(np.asarray(outcome[column])[rows]) for outcome in (shown.expected, shown.got))
    failure = counted(pair.failure(rows[0], Kind.WRONG, expected, got, quantity=column), batch, failed)
    if not alone:
        failure.hint = "On its own this pair is right, so the result depends on the rest of the batch."
    if column is Quantity.GRADIENT:
        failure.components = components(verdicts.got.gradient, verdicts.expected.gradient, batch, failed)
    sizes = (verdicts.absolute, verdicts.relative)[column][:, column]
    failure.errors = {
        family: float(sizes[failed & (batch.family == family)].max()) for family in failure.families
    }
    if (measured := failed & np.isfinite(sizes)).any():
        worst = np.where(measured, sizes, -1).argmax()
        unit = magnitudes(verdicts.expected, batch, verdicts.typical)[worst, column] if column else 1
        failure.greatest, failure.allowed = float(sizes[worst]), float(verdicts.allowed[worst, column] / unit)
    return failure


def compare(
    check: Check,
    tested: Evaluate,
    truth: Evaluate,
    batch: Batch,
    exempt: Exempt,
    tolerance: Tolerance | None = None,
    typical: Typical | None = None,
    noise: Noise | None = None,
) -> Check:
    """Judge every pair, and add the outcome to `check`. By default the truth says what is typical."""
    tolerance = tolerance or TOLERANCES[batch.pred.dtype.name]
    try:
        verdicts = _judge(tested, truth, batch, tolerance, exempt, typical, noise)
    except LossRaised as raised:
        check.failures.append(raised.failure)
        return check
    unnudged = verdicts.relative[~verdicts.nudged]
    greatest = np.where(np.isfinite(unnudged), unnudged, 0).max(0, initial=0)  # a NaN fails, but has no size
    has_gradient = verdicts.got.gradient is not None and verdicts.expected.gradient is not None
    differences = {
        quantity: Difference(float(greatest[quantity]), tolerance[quantity])
        for quantity in (Quantity if has_gradient else [Quantity.VALUE])
    }
    nudged, worst = int(verdicts.nudged.sum()), float(verdicts.shares.max())
    check.count(len(batch.pred), nudged, worst, differences)

    def judge(pair: Batch) -> _Verdicts:
        return _judge(tested, truth, pair, tolerance, exempt, verdicts.typical, noise)

    for column in Quantity:
        if (verdicts.shares[:, column] > 1).any():
            check.failures.append(_mismatch(column, batch, verdicts, judge))
    return check


def check_zero_gradient_at_match(
    check: Check, evaluate: Evaluate, batch: Batch, exempt: Exempt, tolerance: Tolerance
) -> None:
    """Check that the gradient is 0 at a perfect match. That is a kink, where `compare` would allow any."""
    outcome = evaluate(batch)
    typical = Typical.of(outcome, batch)

    def moves(batch: Batch, got: Outcome) -> NDArray[np.bool_]:
        rest = Outcome(got.value, np.zeros(batch.pred.shape))
        wrong = errors(got, rest, batch) > allowances(rest, batch, tolerance, typical)
        return (wrong & ~exempt(batch, got.value))[:, 1] & (batch.pred == batch.target).all(1)

    if (failed := moves(batch, outcome) & (batch.family == "identical")).any():
        pair = smallest(batch, failed, lambda pair: moves(pair, evaluate(pair)))
        failure = pair.failure(0, Kind.NOT_AT_REST, "0", written(evaluate(pair).gradient))
        failure.subject = "when the prediction equals the target"
        check.failures.append(counted(failure, batch, failed))


def _culprit(batch: Batch, fails: Callable[[Batch], NDArray[np.bool_]]) -> Batch:
    """Halve a failing batch for as long as one half fails alone."""
    middle = len(batch.pred) // 2
    if middle:
        for half in (batch.take(slice(middle)), batch.take(slice(middle, None))):
            if fails(half).any():
                return _culprit(half, fails)
    return batch


def _not_finite(quantity: Quantity, evaluate: Evaluate, batch: Batch, failed: NDArray[np.bool_]) -> Finding:
    def fails(pairs: Batch) -> NDArray[np.bool_]:
        return ~finite(evaluate(pairs))[:, quantity]

    pair, hint = smallest(batch, failed, fails), ""
    if not fails(pair)[0]:
        culprits = _culprit(batch.take(batch.family == pair.family[0]), fails)
        if len(culprits.pred) == 1:
            pair = smallest(culprits, np.array([True]), fails)
            hint = "This pair makes the other pairs in its batch fail too."
    got = (
        written(evaluate(pair)[quantity]) if fails(pair)[0] else "NaN or infinity, but only within its batch"
    )
    failure = pair.failure(0, Kind.NOT_FINITE, "finite numbers", got, quantity=quantity, hint=hint)
    return counted(failure, batch, failed)


def require_finite(check: Check, evaluate: Evaluate, batch: Batch) -> None:
    """Add to `check` a failure for values, and one for gradients, that are NaN or infinite."""
    fine = finite(evaluate(batch))
    # Each kind of degenerate box is a cause of its own, and must not hide another.
    causes = [~np.isin(batch.family, list(DEGENERATE)), *(batch.family == name for name in DEGENERATE)]
    for quantity, failed in zip(Quantity, (~fine[:, 0], fine[:, 0] & ~fine[:, 1]), strict=True):
        for cause in causes:
            if (failed & cause).any():
                check.failures.append(_not_finite(quantity, evaluate, batch, failed & cause))
