"""Losses that treat a box as a Gaussian: GWD, KLD, KFIoU, ProbIoU and BCD.

The matrix formulas are expanded in the boxes' own axes into sums of non-negative terms. As
printed they subtract nearly equal numbers, and are NaN on identical boxes even in float64.
"""

import numpy

from rotref.common import Array, Namespace, Pair, centre, choose, into_axes, make_pair, root


def _turn(p: Pair, xp: Namespace) -> tuple[Array, Array]:
    """Return cos² and sin² of the angle between the boxes."""
    turn = p.theta - p.Theta
    return xp.cos(turn) ** 2, xp.sin(turn) ** 2


def _squash(distance: Array, fun: str, tau: float, xp: Namespace) -> Array:
    f = choose("fun", fun, {"log1p": xp.log1p, "sqrt": lambda d: root(d, xp), "none": lambda d: d})(distance)
    return 1 - 1 / (tau + f) if tau >= 1 else f


def gwd_loss(
    pred: Array,
    target: Array,
    *,
    anchor: Array = None,
    fun: str = "log1p",
    tau: float = 0.0,
    alpha: float = 1.0,
    normalize: bool = True,
    held: Array = None,
    xp: Namespace = numpy,
) -> Array:
    """Compute the Wasserstein loss (Yang et al., 2021).

    The squared distance is |d|² + α² tr(Σp + Σt − 2 (Σp^½ Σt Σp^½)^½).
    """
    p = make_pair(pred, target, held, xp)
    cos2, sin2 = _turn(p, xp)
    trace = p.w**2 + p.h**2 + p.W**2 + p.H**2
    along, across = 2 * (p.w * p.W + p.h * p.H), 2 * (p.w * p.H + p.h * p.W)
    # trace − r is (trace² − r²) / (trace + r), with r² = cos2·along² + sin2·across².
    shape = (
        cos2 * ((p.w - p.W) ** 2 + (p.h - p.H) ** 2) * (trace + along)
        + sin2 * ((p.w - p.H) ** 2 + (p.h - p.W) ** 2) * (trace + across)
    ) / (trace + xp.sqrt(cos2 * along**2 + sin2 * across**2))
    distance = root(p.x**2 + p.y**2 + alpha**2 / 4 * shape, xp)
    distance = distance / xp.sqrt(xp.sqrt(p.w * p.h * p.W * p.H)) if normalize else distance
    return _squash(distance, fun, tau, xp)


def _phi(r: Array, xp: Namespace) -> Array:
    """Compute r² − 1 − 2 ln r, by its series if r is near 1."""
    e = r - 1
    return xp.where(abs(e) < 1e-4, e * e * (2 - e * (2 / 3 - e / 2)), e * (r + 1) - 2 * xp.log(r))


def _divergence(
    p: Pair, of: tuple[Array, Array], to: tuple[Array, Array, Array], alpha: float, xp: Namespace
) -> Array:
    """Compute KL(of ‖ to) from the sides of both boxes and the angle of `to`."""
    (W, H), (w, h, theta) = of, to
    cos2, sin2 = _turn(p, xp)
    u, v = into_axes(p.x, p.y, xp.cos(theta), xp.sin(theta))
    shape = cos2 * (_phi(W / w, xp) + _phi(H / h, xp)) + sin2 * (_phi(W / h, xp) + _phi(H / w, xp))
    return 2 / alpha**2 * ((u / w) ** 2 + (v / h) ** 2) + shape / 2


def kld_loss(
    pred: Array,
    target: Array,
    *,
    anchor: Array = None,
    fun: str = "log1p",
    tau: float = 0.0,
    alpha: float = 1.0,
    sqrt: bool = True,
    direction: str = "target_pred",
    scale: float = 1.0,
    held: Array = None,
    xp: Namespace = numpy,
) -> Array:
    """Compute the Kullback-Leibler divergence loss (Yang et al., 2021)."""
    p = make_pair(pred, target, held, xp)

    def target_pred() -> Array:
        return _divergence(p, (p.W, p.H), (p.w, p.h, p.theta), alpha, xp)

    def pred_target() -> Array:
        return _divergence(p, (p.w, p.h), (p.W, p.H, p.Theta), alpha, xp)

    directions = {
        "target_pred": target_pred,
        "pred_target": pred_target,
        "mean": lambda: (target_pred() + pred_target()) / 2,
        "max": lambda: xp.maximum(target_pred(), pred_target()),
        "min": lambda: xp.minimum(target_pred(), pred_target()),
    }
    distance = scale * choose("direction", direction, directions)()
    return _squash(root(distance, xp) if sqrt else distance, fun, tau, xp)


def kfiou_loss(
    pred: Array,
    target: Array,
    *,
    anchor: Array = None,
    fun: str = "none",
    beta: float = 1 / 9,
    held: Array = None,
    xp: Namespace = numpy,
) -> Array:
    """Compute the Kalman-filter IoU loss (Yang et al., 2023).

    The overlap is the box whose covariance is Σp − Σp (Σp + Σt)⁻¹ Σp.
    """
    p = make_pair(pred, target, held, xp)
    cos2, sin2 = _turn(p, xp)
    w2, h2, W2, H2 = p.w**2, p.h**2, p.W**2, p.H**2
    area, Area = p.w * p.h, p.W * p.H
    overlap = area * Area / xp.sqrt(cos2 * (w2 + W2) * (h2 + H2) + sin2 * (w2 + H2) * (h2 + W2))
    shapes = {"none": lambda k: 1 - k, "ln": lambda k: -xp.log(k + 1e-6), "exp": lambda k: xp.expm1(1 - k)}
    return centre(p, anchor, beta, xp) + choose("fun", fun, shapes)(overlap / (area + Area - overlap))


def _bhattacharyya(p: Pair, divisor: float, floor: float, xp: Namespace) -> Array:
    """Compute dᵀS⁻¹d/8 + ½ ln(det S / √(det Σp det Σt)), where S = (Σp + Σt)/2.

    A box's variances are w²/divisor + floor and h²/divisor + floor.
    """
    cos2, sin2 = _turn(p, xp)
    w, h, W, H = p.w, p.h, p.W, p.H
    if floor:
        w, h, W, H = (xp.sqrt(side**2 + divisor * floor) for side in (w, h, W, H))
    least = 4 * w * h * W * H  # det(Σp + Σt) is least + excess, over divisor²
    excess = (w * h - W * H) ** 2 + cos2 * (w * H - h * W) ** 2 + sin2 * (w * W - h * H) ** 2
    u, v = into_axes(p.x, p.y, xp.cos(p.theta), xp.sin(p.theta))
    U, V = into_axes(p.x, p.y, xp.cos(p.Theta), xp.sin(p.Theta))
    offset = ((h * u) ** 2 + (w * v) ** 2 + (H * U) ** 2 + (W * V) ** 2) / (least + excess)
    return divisor / 4 * offset + xp.log1p(excess / least) / 2


def probiou_loss(
    pred: Array,
    target: Array,
    *,
    anchor: Array = None,
    floor: float = 0.0,
    held: Array = None,
    xp: Namespace = numpy,
) -> Array:
    """Compute 1 − ProbIoU (Llerena et al., 2021), which is the Hellinger distance of the Gaussians."""
    return root(-xp.expm1(-_bhattacharyya(make_pair(pred, target, held, xp), 12, floor, xp)), xp)


def bcd_loss(
    pred: Array,
    target: Array,
    *,
    anchor: Array = None,
    fun: str = "sqrt",
    tau: float = 1.0,
    held: Array = None,
    xp: Namespace = numpy,
) -> Array:
    """Compute the Bhattacharyya distance loss, as MMRotate's GDLoss_v1 does."""
    return 1 - 1 / (tau + _squash(_bhattacharyya(make_pair(pred, target, held, xp), 4, 0, xp), fun, 0, xp))
