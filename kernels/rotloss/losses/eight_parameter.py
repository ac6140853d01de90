"""Losses on the four corners: smooth-L1 and RSDet's modulated form."""

from functools import reduce
from operator import and_

from torch import Tensor

from rotloss.arguments import Backend, Reduction, flag, number
from rotloss.dispatch import run_loss
from rotloss.formula import op
from rotloss.formula.elementary import pick, total
from rotloss.formula.kernel import sum_of_columns
from rotloss.formula.op import Row, Value
from rotloss.losses.corners import make_corners
from rotloss.losses.terms import per_length, smooth


def _pairings(pred: Row, target: Row, anchor: Row | None, beta: Value, relative: bool) -> list[Row]:
    """Return the eight smooth-L1 terms for the corners as listed, and shifted by one place either way."""
    own, goal, unit, side = make_corners(pred, target)
    per: Row = per_length(unit, side, anchor, relative)
    if len(pred) == len(target) == 5:
        # Fused multiply-adds may round two equal boxes' corners apart, and L1 has its full gradient there.
        per = pick(~reduce(and_, map(op.equal, pred, target)), per, (0, 0))
    return [
        [smooth((own[i] - goal[(i + 2 * shift) % 8]) * per[i % 2], beta) for i in range(8)]
        for shift in (0, -1, 1)
    ]


def _smooth_l1_terms(pred: Row, target: Row, anchor: Row | None, beta: Value, relative: bool) -> Row:
    return _pairings(pred, target, anchor, beta, relative)[0]


@sum_of_columns(8, _smooth_l1_terms)
def smooth_l1_8p(pred: Row, target: Row, anchor: Row | None, beta: Value, relative: bool) -> Value:
    return total(_smooth_l1_terms(pred, target, anchor, beta, relative))


def modulated_8p(pred: Row, target: Row, anchor: Row | None, beta: Value, relative: bool) -> Value:
    # Under L1, pairings tie exactly where boxes lie side by side, and the shifted one is then at a
    # kink. Rounding must not hand it the gradient.
    margin = op.by_dtype(beta, 1 - 5e-7, 1 - 1e-15)
    costs = map(total, _pairings(pred, target, anchor, beta, relative))
    return reduce(lambda best, other: op.where(other < best * margin, other, best), costs)


def smooth_l1_8p_loss(
    pred: Tensor,
    target: Tensor,
    *,
    anchor: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: Reduction = "mean",
    avg_factor: float | Tensor | None = None,
    backend: Backend | None = None,
    beta: float = 1 / 9,
    relative: bool = True,
) -> Tensor:
    """Compute the smooth L1 loss between corresponding corners, which is a baseline of RSDet.

    The loss is `Σ s((xᵢ − x*ᵢ)/ux) + s((yᵢ − y*ᵢ)/uy)`, where a star marks the target, `s` is smooth L1 and
    `(ux, uy)` is the unit of length. Boxes are first turned into ordered corners, whereas corners are taken
    in the given order. The loss jumps when another corner becomes the first. If `pred` holds corners, a
    `weight` of shape (..., 8) weights each coordinate's term.

    `anchor`, `weight`, `reduction`, `avg_factor` and `backend` are the same for every loss, and are described
    in `help(rotloss)`.

    Args:
        pred: Predicted boxes of shape (..., 5), as (cx, cy, w, h, θ) with θ in radians, or corners of shape
            (..., 8) or (..., 4, 2).
        target: Target boxes or corners, whose leading axes equal those of `pred` or broadcast to them.
        beta: Error at which smooth L1 changes from quadratic to linear. With 0, it is plain L1.
        relative: If true, errors are divided by the unit of length. If false, they are in pixels.

    Returns:
        A scalar, or one value per pair with `reduction="none"`.

    Examples:
        >>> pred = torch.tensor([[54.0, 49.0, 70.0, 24.0, 0.1]])
        >>> target = torch.tensor([[50.0, 50.0, 80.0, 20.0, 0.3]])
        >>> rotloss.smooth_l1_8p_loss(pred, target)
        tensor(0.8882)
    """
    numbers, options = (number("beta", beta),), (flag("relative", relative),)
    return run_loss(
        smooth_l1_8p,
        numbers,
        options,
        pred,
        target,
        anchor if relative else None,
        weight,
        reduction,
        avg_factor,
        backend,
        widths=(5, 8),
    )


def modulated_8p_loss(
    pred: Tensor,
    target: Tensor,
    *,
    anchor: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: Reduction = "mean",
    avg_factor: float | Tensor | None = None,
    backend: Backend | None = None,
    beta: float = 0.0,
    relative: bool = True,
) -> Tensor:
    """Compute RSDet's eight-parameter modulated loss (Qian et al., 2021, Eq. 6).

    The loss is the smallest value of `Σ s((xᵢ − x*ᵢ)/ux) + s((yᵢ − y*ᵢ)/uy)` over three pairings of the
    corners: as given, and shifted by one place in either direction. A star marks the target, `s` is smooth
    L1 and `(ux, uy)` is the unit of length. Boxes are first turned into ordered corners.

    `anchor`, `weight`, `reduction`, `avg_factor` and `backend` are the same for every loss, and are described
    in `help(rotloss)`.

    Args:
        pred: Predicted boxes of shape (..., 5), as (cx, cy, w, h, θ) with θ in radians, or corners of shape
            (..., 8) or (..., 4, 2).
        target: Target boxes or corners, whose leading axes equal those of `pred` or broadcast to them.
        beta: Error at which smooth L1 changes from quadratic to linear. With 0, it is plain L1.
        relative: If true, errors are divided by the unit of length. If false, they are in pixels.

    Returns:
        A scalar, or one value per pair with `reduction="none"`.

    Examples:
        >>> pred = torch.tensor([[54.0, 49.0, 70.0, 24.0, 0.1]])
        >>> target = torch.tensor([[50.0, 50.0, 80.0, 20.0, 0.3]])
        >>> rotloss.modulated_8p_loss(pred, target)
        tensor(1.2899)
    """
    numbers, options = (number("beta", beta),), (flag("relative", relative),)
    return run_loss(
        modulated_8p,
        numbers,
        options,
        pred,
        target,
        anchor if relative else None,
        weight,
        reduction,
        avg_factor,
        backend,
        widths=(5, 8),
    )
