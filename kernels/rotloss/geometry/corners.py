"""RSDet's order of a quadrilateral's corners."""

from typing import NamedTuple

import torch
from torch import Tensor

from rotloss import shapes
from rotloss.arguments import Backend
from rotloss.arrays import accepts_arrays
from rotloss.dispatch import run_loss
from rotloss.formula import op
from rotloss.formula.elementary import pick
from rotloss.formula.op import Row, Value

_UNCHANGED = 0b11_10_01_00


class _Corner(NamedTuple):
    x: Value
    y: Value
    place: Value


def _exchanged(swap: Value, p: _Corner, q: _Corner) -> tuple[_Corner, _Corner]:
    return _Corner(*pick(swap, q, p)), _Corner(*pick(swap, p, q))


def _left_of(p: _Corner, q: _Corner) -> Value:
    return (p.x < q.x) | (op.equal(p.x, q.x) & (p.y < q.y))


def corner_order(quad: Row, target: Row, anchor: None) -> Value:
    """Return the order of the corners as one number, with two bits for each position."""
    corners = [_Corner(quad[2 * i], quad[2 * i + 1], op.constant(i, quad[0].dtype)) for i in range(4)]
    for i in (1, 2, 3):
        corners[0], corners[i] = _exchanged(_left_of(corners[i], corners[0]), corners[0], corners[i])
    first = corners[0]

    def turn(p: _Corner, q: _Corner) -> tuple[Value, Value]:
        """Return whether q is anticlockwise from p, seen from the first corner, and if they are collinear."""
        px, py, qx, qy = (
            op.wide(a) - op.wide(b) for point in (p, q) for a, b in zip(point[:2], first, strict=False)
        )
        return py * qx < px * qy, op.equal(py * qx, px * qy)

    for i in (1, 2, 1):
        p, q = corners[i : i + 2]
        anticlockwise, in_line = turn(p, q)
        corners[i : i + 2] = _exchanged(anticlockwise | (in_line & _left_of(q, p)), p, q)
    _, second, third, fourth = corners
    # On the way back to the first corner, the farther of two in line comes first.
    third, fourth = _exchanged(turn(third, fourth)[1] & ~turn(second, fourth)[1], third, fourth)
    return first.place + 4 * second.place + 16 * third.place + 64 * fourth.place


@accepts_arrays
def order_corners(quads: Tensor, *, backend: Backend | None = None) -> Tensor:
    """Reorder the corners of quadrilaterals as RSDet's Algorithm 1 does.

    The leftmost corner comes first; of two, the one with the smaller y. The others follow clockwise, with y
    pointing up. Triangles and non-convex quadrilaterals also get one fixed order.

    Args:
        quads: Corners of shape (..., 8) or (..., 4, 2), in any order.
        backend: "triton" or "cpu". By default it follows the device.

    Returns:
        The ordered corners, in the shape of `quads`. Gradients follow the corners.

    Examples:
        >>> rotloss.order_corners(torch.tensor([4.0, 4, 0, 0, 4, 0, 0, 4]))
        tensor([0., 0., 0., 4., 4., 4., 4., 0.])
    """
    points = shapes.as_boxes("quads", quads, (8,)).reshape(-1, 4, 2)
    rows = points.detach().flatten(1)
    code = run_loss(
        corner_order, (), (), rows, rows, None, None, "none", None, backend, (8,), ("quads", "quads")
    )
    order = code.nan_to_num(_UNCHANGED).long()[:, None] >> torch.arange(0, 8, 2, device=quads.device) & 3
    return points.gather(1, order[:, :, None].expand(-1, 4, 2)).reshape(quads.shape)
