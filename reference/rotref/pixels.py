"""Losses that draw both boxes on a tsize × tsize grid: Elliptic Energy and PIoU."""

import numpy

from rotref.common import Array, Namespace, Pair, centre, constant, make_pair

EMPTY = 1e-9  # a box far smaller than a pixel has an empty mask
Placed = tuple[Array, Array, Array, Array, Array]  # cx, cy, w/2, h/2 in pixels, and the angle


def _sigmoid(x: Array, xp: Namespace) -> Array:
    return xp.sigmoid(x) if hasattr(xp, "sigmoid") else 1 / (1 + xp.exp((-x).clip(max=300)))


def _upright_half_sides(w: Array, h: Array, theta: Array, xp: Namespace) -> tuple[Array, Array]:
    cos, sin = abs(xp.cos(theta)), abs(xp.sin(theta))
    return (w * cos + h * sin) / 2, (w * sin + h * cos) / 2


def place(pred: Array, target: Array, held: Array, tsize: int, xp: Namespace) -> tuple[Pair, Placed, Placed]:
    """Fit the upright rectangle around both boxes to the grid, as in Fig. 3 of the Elliptic Energy paper."""
    p = make_pair(pred, target, held, xp)
    q = Pair(*map(constant, p)) if held is None else make_pair(held, target, None, xp)
    rx, ry = _upright_half_sides(q.w, q.h, q.theta, xp)
    Rx, Ry = _upright_half_sides(q.W, q.H, q.Theta, xp)
    left, top = xp.minimum(q.x - rx, -Rx), xp.minimum(q.y - ry, -Ry)
    zoom = tsize / xp.maximum(xp.maximum(q.x + rx, Rx) - left, xp.maximum(q.y + ry, Ry) - top)
    return (
        p,
        ((p.x - left) * zoom, (p.y - top) * zoom, p.w * zoom / 2, p.h * zoom / 2, p.theta),
        (-left * zoom, -top * zoom, p.W * zoom / 2, p.H * zoom / 2, p.Theta),
    )


def _pixels_from_centre(box: Placed, tsize: int, xp: Namespace) -> tuple[Array, ...]:
    """Return the pixels' x as a row and their y as a column, so that only their sums fill the grid."""
    cx, cy, a, b, theta = (number[..., None, None] for number in box)
    pixels = xp.arange(tsize, dtype=cx.dtype, device=getattr(cx, "device", None)) + 0.5
    return pixels - cx, pixels[:, None] - cy, a, b, xp.cos(theta), xp.sin(theta)


def ellipse_mask(box: Placed, tsize: int, k: float, xp: Namespace) -> Array:
    """Compute a box's soft elliptical mask by Eq. 1, 4 and 5 of the Elliptic Energy paper."""
    x, y, a, b, cos, sin = _pixels_from_centre(box, tsize, xp)
    f = (x * (cos / a) + y * (sin / a)) ** 2 + (y * (cos / b) - x * (sin / b)) ** 2
    return _sigmoid(-k * (f - 1), xp)


def _box_mask(box: Placed, tsize: int, k: float, xp: Namespace) -> Array:
    x, y, a, b, cos, sin = _pixels_from_centre(box, tsize, xp)
    ku, kv = x * (k * cos) + y * (k * sin), y * (k * cos) - x * (k * sin)
    return _sigmoid(k * a - abs(ku), xp) * _sigmoid(k * b - abs(kv), xp)


def _total(image: Array) -> Array:
    return image.sum((-2, -1))


def eel_loss(
    pred: Array,
    target: Array,
    *,
    anchor: Array = None,
    tsize: int = 50,
    k: float = 10.0,
    lam: float = 1e-3,
    beta: float = 1 / 9,
    held: Array = None,
    xp: Namespace = numpy,
) -> Array:
    """Compute the Elliptic Energy Loss (Zhang, Luo, Meng and Wu) by Eq. 6 to 11."""
    p, pred_box, target_box = place(pred, target, held, tsize, xp)
    C, T = ellipse_mask(pred_box, tsize, k, xp), ellipse_mask(target_box, tsize, k, xp)
    inside, both = _total(C), _total(C * T)
    c1 = both / (inside + EMPTY)
    c2 = (_total(T) - both) / (tsize * tsize - inside + EMPTY)
    energy = _total((C * (T - c1[..., None, None])) ** 2) + _total(((1 - C) * (T - c2[..., None, None])) ** 2)
    return centre(p, anchor, beta, xp) / 2 + lam * energy


def piou_loss(
    pred: Array,
    target: Array,
    *,
    anchor: Array = None,
    tsize: int = 50,
    k: float = 10.0,
    held: Array = None,
    xp: Namespace = numpy,
) -> Array:
    """Compute the Pixels-IoU loss (Chen et al., 2020) on the grid of `eel_loss`."""
    _, pred_box, target_box = place(pred, target, held, tsize, xp)
    P, T = _box_mask(pred_box, tsize, k, xp), _box_mask(target_box, tsize, k, xp)
    both = _total(P * T)
    return -xp.log((both / (_total(P) + _total(T) - both + EMPTY)).clip(min=1e-6))
