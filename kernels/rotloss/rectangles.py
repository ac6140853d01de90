"""The rectangle of least area around any number of points."""

import torch
from torch import Tensor

TIE = 1e-9  # areas that differ by less than this share are equal
ROUNDING = 16 * torch.finfo(torch.float64).eps
HARMLESS = 1e-3  # Rounding to float32 may move a point by this share of the shape's thickness.
SLOPE = 2**-0.5  # Points are sorted along this slope. It is irrational, so no two points of a pixel grid tie.
_CELLS = {"cpu": 2**17}  # point pairs held at a time; on a CPU they stay in the cache
_GPU_CELLS = 2**24

# Below, x and y are (points, shapes), and the arithmetic runs along the long axis.


def _as_either_dtype_holds_them(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Round the points to float32, so that both dtypes choose the same edge.

    Points are left as they are if rounding would deform their shape.
    """
    dx, dy = x - x.mean(0), y - y.mean(0)
    xx, yy, xy = (dx * dx).mean(0), (dy * dy).mean(0), (dx * dy).mean(0)
    thickness = ((xx * yy - xy * xy) / (xx + yy)).sqrt()
    coarse_x, coarse_y = x.float().to(x.dtype), y.float().to(y.dtype)
    harmless = torch.maximum((coarse_x - x).abs(), (coarse_y - y).abs()).amax(0) < HARMLESS * thickness
    return torch.where(harmless, coarse_x, x), torch.where(harmless, coarse_y, y)


def _span(values: Tensor) -> Tensor:
    return values.amax(0) - values.amin(0)


def _best_edge(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return the ends of the hull's edge along which the rectangle lies, as indices of shape (1, shapes)."""
    x, y = _as_either_dtype_holds_them(x, y)
    # Once they are sorted, nothing depends on the order that the points came in.
    order = torch.argsort(x + y * SLOPE, dim=0, stable=True)
    x, y = x.gather(0, order), y.gather(0, order)
    x, y = x - x[0], y - y[0]

    # Seen from a corner of the hull, the next corner lies at the widest angle from the centroid.
    dx, dy = x[:, None] - x, y[:, None] - y
    inward_x, inward_y = x.mean(0) - x, y.mean(0) - y
    angle = torch.atan2(inward_x * dy - inward_y * dx, inward_x * dx + inward_y * dy)
    ends = angle.masked_fill((dx == 0) & (dy == 0), -4).max(0).indices
    edge_x, edge_y = x.gather(0, ends) - x, y.gather(0, ends) - y
    length = torch.hypot(edge_x, edge_y)
    w, h = _span(dx * edge_x + dy * edge_y) / length, _span(dy * edge_x - dx * edge_y) / length

    # All three edges of an acute triangle give one area. Of such edges take the longest, then the first.
    area = w * h
    best = torch.where(area <= area.amin(0) * (1 + TIE), length, -1).max(0, keepdim=True).indices
    return order.gather(0, best), order.gather(0, ends.gather(0, best))


def _set(value: Tensor, where: Tensor, to: Tensor | float) -> Tensor:
    """Change the value where the mask is true, and keep its gradient."""
    return torch.where(where, value - value.detach() + to, value)


def _rectangles(points: Tensor) -> Tensor:
    # Apple's GPUs have no float64.
    x, y = points.permute(2, 1, 0).to(torch.float32 if points.is_mps else torch.float64).contiguous()
    start, end = _best_edge(x.detach(), y.detach())
    noise = ROUNDING * torch.maximum(x.detach().abs(), y.detach().abs()).amax(0)
    x0, y0 = x.gather(0, start)[0], y.gather(0, start)[0]
    x, y = x - x0, y - y0
    dx, dy = (_set(z, z.abs() <= noise, 0) for z in (x.gather(0, end)[0], y.gather(0, end)[0]))
    dx = _set(dx, (dx == 0) & (dy == 0), 1)

    # Quarter turns are exact, so an upright box gets an angle of exactly 0.
    turn = (dy > dx.abs()) | (dy < -dx.abs()) | (dy == dx)
    dx, dy = torch.where(turn, dy, dx), torch.where(turn, -dx, dy)
    length = torch.hypot(dx, dy) * dx.detach().sign()
    cos, sin = dx / length, dy / length
    along, across = x * cos + y * sin, y * cos - x * sin
    u, v = ((z.amax(0) + z.amin(0)) / 2 for z in (along, across))
    w, h = (_set(side, side <= noise, 0) for side in (_span(along), _span(across)))
    h = _set(h, (h - w).abs() <= noise, w.detach())  # rounding must not pick a square's long side
    return torch.stack([x0 + (u * cos - v * sin), y0 + (u * sin + v * cos), w, h, torch.atan2(sin, cos)], -1)


def least_area_rectangles(points: Tensor) -> Tensor:
    """Find the rectangle of least area around each set of points.

    The time grows with K², so pass only the convex hull of a long outline.

    Args:
        points: Points of shape (..., K, 2), in any order.

    Returns:
        Boxes of shape (..., 5) in float64, with angles in [−π/4, π/4). Gradients flow through.

    Examples:
        >>> least_area_rectangles(torch.tensor([[0.0, 0], [4, 0], [4, 2], [0, 2], [1, 1]]))[:4]
        tensor([2., 1., 4., 2.], dtype=torch.float64)
    """
    count = points.shape[-2]
    shapes = points.reshape(-1, count, 2)
    at_a_time = max(_CELLS.get(points.device.type, _GPU_CELLS) // count**2, 1)
    return torch.cat([_rectangles(part) for part in shapes.split(at_a_time)]).reshape(*points.shape[:-2], 5)
