"""Check IoU and NMS against Shapely, and the gradients of IoU against those of the reference."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import rotloss
import rotref
from rotbench.boxes import shapes
from rotbench.boxes.families import Boxes, around, generator
from rotbench.checks.evaluate import Batch, Outcome, array, evaluator, remembered, shared_outcomes
from rotbench.checks.findings import Kind, Quantity
from rotbench.checks.operations import check_operations
from rotbench.checks.records import Check, Settings, Topic
from rotbench.checks.rule import FAINT_OVERLAP, TOLERANCES, Typical, compare, counted, written
from rotloss.arguments import Backend
from rotref.iou import clipped_iou

_SIDE = 45  # of the N×M matrices, so that their last vectors are part full
# Shapes with no area, and edges that coincide, have no one gradient. It must be finite.
_NO_GRADIENT = ("zero-sided", "lines", "collinear edges", "shared edge")
# The gradient must be exactly 0. At a perfect match, which is a kink, the nudges would excuse any.
_AT_REST = ("identical", "disjoint")
_FAMILIES = {
    5: (shapes.rectangle_family, shapes.RECTANGLE_FAMILIES),
    7: (shapes.solid_family, shapes.SOLID_FAMILIES),
    8: (shapes.quad_family, shapes.QUAD_FAMILIES),
}


class _Measure(NamedTuple):
    width: int
    mode: str = "iou"

    def name(self, prefix: str = "") -> str:
        return f"{prefix}skew_iou_3d" if self.width == 7 else f"{prefix}skew_iou"

    def function(self, package: Any, prefix: str = "", **keywords: Any) -> Callable[..., Any]:
        """Return the function in rotloss, or the reference of the same name in rotref."""
        keywords |= {} if self.width == 7 else {"mode": self.mode}
        return partial(getattr(package, self.name(prefix)), **keywords)


# The rows of verify's table.
ROWS = {
    "geometry": [_Measure(5)],
    "quadrilaterals": [_Measure(8)],
    "IoF": [_Measure(5, "iof"), _Measure(8, "iof")],
    "3D": [_Measure(7)],
}


def _as_width(width: int, rectangles: Boxes, rng: np.random.Generator) -> Boxes:
    if width == 7:
        return shapes.with_height(rectangles, *rng.uniform([[0], [20]], [[10], [40]], (2, len(rectangles))))
    return shapes.as_quadrilaterals(rng, rectangles) if width == 8 else rectangles


def _draw(width: int, count: int, settings: Settings, dtype: str) -> Batch:
    """Draw `count` pairs from every family, and from the user's boxes."""
    family, names = _FAMILIES[width]
    count = max(count, 1)
    parts = {
        name: tuple(family(name, count, settings.seed, dtype))
        for name in names
        if name not in settings.waived
    }
    if settings.targets is not None:
        rng = generator(settings.seed, "shapes")
        pairs = around(settings.targets, count, settings.seed)
        parts["your boxes"] = tuple(_as_width(width, side, rng).astype(dtype) for side in pairs)
    pred, target = (np.concatenate(side) for side in zip(*parts.values(), strict=True))
    return Batch(pred, target, np.repeat(list(parts), count))


@contextmanager
def _failures_of(check: Check, name: str) -> Iterator[None]:
    """Attribute the failures that are added in the block to the function of this name."""
    start = len(check.failures)
    yield
    for failure in check.failures[start:]:
        failure.function = name


def _none_exempt(batch: Batch, value: NDArray) -> NDArray[np.bool_]:
    return np.zeros((len(value), 2), bool)


def _check_values(
    check: Check, function: Callable[..., Tensor], measure: _Measure, batch: Batch, device: str
) -> None:
    """Compare the values with Shapely's at an absolute tolerance. Only float64 allows for its rounding."""
    tolerance = TOLERANCES[batch.pred.dtype.name]
    tolerance = tolerance._replace(nudge=0) if batch.pred.dtype == np.float32 else tolerance
    tested = evaluator(lambda a, b, _: function(a, b), device, gradient=False, rows=4096)

    def oracle(pairs: Batch) -> Outcome:
        return Outcome(measure.function(rotref)(pairs.pred, pairs.target), None)

    truth = remembered(oracle, shared_outcomes(check.loss), measure)
    compare(check, tested, truth, batch, _none_exempt, tolerance, Typical())


def _check_gradient(
    check: Check,
    name: object,
    tested: Callable[..., Tensor],
    reference: Callable[..., Tensor],
    batch: Batch,
    device: str,
) -> None:
    """Compare the gradient with respect to the first argument with the reference's."""

    def exempt(pairs: Batch, value: NDArray) -> NDArray[np.bool_]:
        faint = value > FAINT_OVERLAP  # the logarithm of next to no overlap
        return np.column_stack([faint, faint | np.isin(pairs.family, _NO_GRADIENT + _AT_REST)])

    ours = remembered(evaluator(lambda a, b, _: tested(a, b), device))
    truth = remembered(evaluator(lambda a, b, _: reference(a, b)), shared_outcomes(check.loss), name)
    compare(check, ours, lambda pairs: truth(pairs.astype(np.float64)), batch, exempt, typical=Typical())
    at_rest, gradient = np.isin(batch.family, _AT_REST), ours(batch).gradient
    if gradient is None:
        return
    still, gradient = batch.take(at_rest), gradient[at_rest]
    if (moves := np.asarray(gradient.any(1))).any():
        row = int(moves.argmax())
        shapes = f"for {still.family[row]} shapes"
        failure = still.failure(row, Kind.NOT_AT_REST, "0", written(gradient[[row]]), subject=shapes)
        check.failures.append(counted(failure, still, moves))


def _check_matrix(check: Check, measure: _Measure, batch: Batch, backend: Backend, device: str) -> None:
    """Check the difficult pairs on the diagonal of a matrix, and then every element of a small matrix."""
    matrix, rowwise = (measure.function(rotloss, prefix, backend=backend) for prefix in ("pairwise_", ""))
    _check_values(check, lambda a, b: matrix(a, b).diagonal(), measure, batch, device)
    rows = np.linspace(0, len(batch.pred) - 1, _SIDE).astype(int)
    a, b = batch.pred[rows], batch.target[rows[:-2]]
    first, second = torch.tensor(a, device=device), torch.tensor(b, device=device)
    got = array(matrix(first, second))
    # The oracle's grid is too coarse for the float64 IoF of a speck in a large box.
    expected = (
        measure.function(rotref, "pairwise_")(a, b)
        if a.dtype == np.float32
        else array(rowwise(first[:, None].expand(-1, len(b), -1), second.expand(len(a), -1, -1)))
    )
    check.pairs += got.size
    for i, j in np.argwhere(~(abs(got - expected) <= TOLERANCES[a.dtype.name].value))[:1]:
        pair = Batch.of(a[[i]], b[[j]])
        check.failures.append(
            pair.failure(0, Kind.WRONG, written(expected[i, j]), written(got[i, j]), quantity=Quantity.VALUE)
        )


def check_oracle(row: str, settings: Settings) -> Check:
    """Compare two independent algorithms: Shapely's overlay, and the reference's clipping."""
    check = Check(row, Topic.REFERENCE)
    for measure in ROWS[row]:
        batch = _draw(measure.width, settings.pairs // 3, settings, "float64")
        _check_values(check, partial(clipped_iou, mode=measure.mode, xp=torch), measure, batch, "cpu")
    return check


def _exchanged(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda b, a: function(a, b)


def check_geometry(row: str, backend: Backend, dtype: str, settings: Settings) -> Check:
    check, device = Check(row, Topic.KERNEL, backend, dtype), settings.device
    for measure in ROWS[row]:
        # The reference's gradient is slow, so it gets fewer pairs.
        batch, few = (_draw(measure.width, settings.pairs // share, settings, dtype) for share in (3, 25))
        ours, reference = (
            measure.function(rotloss, backend=backend),
            partial(clipped_iou, mode=measure.mode, xp=torch),
        )
        with _failures_of(check, measure.name()):
            _check_values(check, ours, measure, batch, device)
            _check_gradient(check, (measure, "first"), ours, reference, few, device)
        with _failures_of(check, f"{measure.name()}(target, pred)"):
            exchanged = few._replace(pred=few.target, target=few.pred)
            _check_gradient(
                check, (measure, "second"), _exchanged(ours), _exchanged(reference), exchanged, device
            )
        with _failures_of(check, measure.name("pairwise_")):
            _check_matrix(check, measure, few, backend, device)
    check_operations(check, settings)
    if row == "quadrilaterals":
        for mode in ("linear", "square", "log") if dtype == "float32" else ("log",):
            loss: Any = partial(rotloss.skew_iou_loss, reduction="none", backend=backend)
            with _failures_of(check, f"skew_iou_loss:mode={mode}"):
                reference = partial(rotref.skew_iou_loss, mode=mode, xp=torch)
                _check_gradient(check, mode, partial(loss, mode=mode), reference, few, device)
    return check


def launch_all(row: str) -> None:
    """Launch each kind of Triton kernel for the row's first measure. The others would be slow to compile."""
    measure = ROWS[row][0]
    box = torch.ones(64, measure.width)
    measure.function(rotloss, backend="triton")(box.clone().requires_grad_(), box)
    for dtype in (torch.float32, torch.float64) if row == "geometry" else (torch.float32,):
        measure.function(rotloss, "pairwise_", backend="triton")(box.to(dtype), box)
    if measure.mode == "iou" and measure.width != 7:
        rotloss.nms(box, box[:, 0], 0.5, backend="triton")
    if row == "quadrilaterals":
        rotloss.order_corners(torch.ones(64, 8), backend="triton")
