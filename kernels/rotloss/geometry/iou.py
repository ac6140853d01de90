"""Exact IoU and IoF, row by row, of rectangles, quadrilaterals and 3D boxes."""

from functools import cache
from typing import Literal

import torch
from torch import Tensor

from rotloss import shapes, tensors
from rotloss.arguments import Backend, choice
from rotloss.arrays import accepts_arrays
from rotloss.autograd import evaluate
from rotloss.dispatch import run_loss
from rotloss.formula import op
from rotloss.formula.kernel import Formula, Kernel, Outline
from rotloss.formula.op import Row, Value
from rotloss.geometry import operators, quadrilaterals, rectangles
from rotloss.geometry.overlap import Overlap
from rotloss.operators import may_need_gradient

Mode = Literal["iou", "iof"]
MODES = ("iou", "iof")
# The numbers in a box: a rectangle or four corners; a 3D box.
FLAT, SOLID = (5, 8), (7,)


def overlap(a: Row, b: Row) -> Overlap:
    if len(a) == len(b) == 5:
        return rectangles.overlap(a, b)[0]
    return rectangles.overlap_3d(a, b) if len(a) in SOLID else quadrilaterals.overlap(a, b)


def outline(box: Row) -> Outline:
    if len(box) == 8:
        return quadrilaterals.outline(box)
    return rectangles.outline(rectangles.footprint(box) if len(box) in SOLID else box)


def _in_float64(a: Row, b: Row, ratio: str) -> Value:
    areas = overlap([op.wide(x) for x in a], [op.wide(x) for x in b])
    return op.cast(areas.at_rest(getattr(areas, ratio)), a[0].dtype)


def pairwise_iou(a: Row, b: Row, anchor: None) -> Value:
    return overlap(a, b).iou


def iou(a: Row, b: Row, anchor: None) -> Value:
    """Compute the IoU of one pair.

    Quadrilaterals use float64 throughout. Their preparation is in float64 anyway and takes most of the time,
    and the gradient of two thin shapes that cross needs the precision.
    """
    if 8 in (len(a), len(b)):
        return _in_float64(a, b, "iou")
    areas = overlap(a, b)
    return areas.at_rest(areas.iou)


def iof(a: Row, b: Row, anchor: None) -> Value:
    """Compute the IoF of one pair in float64.

    In float32, the edge of a large box would be too imprecise for a small box that lies on it.
    """
    return _in_float64(a, b, "iof")


def iof_exchanged(b: Row, a: Row, anchor: None) -> Value:
    return iof(a, b, anchor)


# A kernel gives the gradient of its first box, so each mode has a formula that takes a first, and one for b.
FORMULAS: dict[str, tuple[Formula, Formula]] = {"iou": (iou, iou), "iof": (iof, iof_exchanged)}


@cache
def iou_kernel(dtype: torch.dtype, widths: tuple[int, int], mode: str = "iou") -> Kernel:
    symmetric = mode == "iou" and widths[0] == widths[1]
    formula = pairwise_iou if mode == "iou" else iof
    return Kernel(formula, tensors.precision(dtype), widths, symmetric=symmetric, prefilter=outline)


def _values(a: Tensor, b: Tensor, backend: str, mode: str) -> Tensor:
    return evaluate(FORMULAS[mode][0], (), (), a, b, None, None, None, backend, False)[0]


def row_gradients(
    upstream: Tensor, moving: Tensor, fixed: Tensor, backend: str, mode: str, side: int
) -> Tensor:
    """Return the gradient of the boxes `moving`, which are `a` if `side` is 0 and `b` if it is 1."""
    grads = evaluate(FORMULAS[mode][side], (), (), moving, fixed, None, upstream, None, backend, True)[1]
    assert grads is not None
    return grads


_operator = operators.register("skew_iou", _values, row_gradients, pairwise=False)


def _row_by_row(a: Tensor, b: Tensor, mode: str, widths: tuple[int, ...], backend: Backend | None) -> Tensor:
    def towards(side: int, moving: Tensor, fixed: Tensor, names: tuple[str, str]) -> Tensor:
        formula = FORMULAS[mode][side]
        return run_loss(formula, (), (), moving, fixed, None, None, "none", None, backend, widths, names)

    if not (isinstance(b, Tensor) and may_need_gradient(b)):
        return towards(0, a, b, ("a", "b"))
    a, b = shapes.as_pair(("a", "b"), a, b, widths)
    tensors.refuse_tangents(a, b)
    if tensors.is_traced():
        return operators.call(_operator, a, b, backend, mode)
    # Two losses, each with the gradient of its first box, are faster than an operator, and can be fused.
    value, again = towards(0, a, b.detach(), ("a", "b")), towards(1, b, a.detach(), ("b", "a"))
    return value + (again - again.detach())


@accepts_arrays
def skew_iou(a: Tensor, b: Tensor, mode: Mode = "iou", *, backend: Backend | None = None) -> Tensor:
    """Compute the exact IoU of each box of `a` with the box in the same row of `b`.

    Args:
        a: (..., 5) boxes, or corners of shape (..., 8) or (..., 4, 2).
        b: Boxes in any of those forms, whose leading axes equal those of `a` or broadcast to them.
        mode: With "iof", the overlap is divided by the area of `a`, and not by the union.
        backend: "triton" or "cpu". By default it follows the device.

    Returns:
        One value per row, which is differentiable in both boxes. NumPy arrays give an array.

    Examples:
        >>> skew_iou(torch.tensor([[0.0, 0, 4, 2, 0]]), torch.tensor([0.0, 0, 2, 2, 0]))
        tensor([0.5000])
    """
    return _row_by_row(a, b, choice("mode", mode, MODES), FLAT, backend)


@accepts_arrays
def skew_iou_3d(a: Tensor, b: Tensor, *, backend: Backend | None = None) -> Tensor:
    """Compute the exact IoU of each 3D box of `a` with the box in the same row of `b`.

    Args:
        a: Boxes of shape (..., 7), as (cx, cy, cz, w, h, depth, θ). θ is the rotation about the z axis in
            radians, and `cz` is the middle of the box, not its floor.
        b: Boxes whose leading axes equal those of `a` or broadcast to them.
        backend: "triton" or "cpu". By default it follows the device.

    Returns:
        One value per row, which is differentiable in both boxes. NumPy arrays give an array.

    Examples:
        >>> cube = torch.tensor([[0.0, 0, 0, 2, 2, 2, 0.5]])
        >>> rotloss.skew_iou_3d(cube, torch.tensor([[0.0, 0, 1, 2, 2, 2, 0.5]]))
        tensor([0.3333])
    """
    return _row_by_row(a, b, "iou", SOLID, backend)
