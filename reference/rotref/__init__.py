"""Reference implementations of the losses in float64 NumPy, and exact IoU on Shapely.

The references follow their papers' equations, except that the Gaussian losses are rearranged to avoid
cancellation. Each takes the parameters of the `rotloss` function of the same name, and returns one value per
pair. All have these further arguments:

- `xp`: The array library. With `xp=torch`, the same code runs on tensors, in their own dtype, under autograd.
- `held`: The prediction at which the loss's constants are computed, such as the position of a pixel grid. Fix
  it to compare the gradient with finite differences.

Examples:
    >>> rotref.kld_loss(np.array([[54.0, 49, 70, 24, 0.1]]), np.array([[50.0, 50, 80, 20, 0.3]])).round(4)
    array([0.401])
"""

from rotref.corners import box_corners, order_corners
from rotref.gaussian import bcd_loss, gwd_loss, kfiou_loss, kld_loss, probiou_loss
from rotref.iou import iou_smooth_l1_loss, skew_iou_loss
from rotref.oracle import nms, pairwise_skew_iou, pairwise_skew_iou_3d, skew_iou, skew_iou_3d
from rotref.pixels import eel_loss, piou_loss
from rotref.projections import mgiou_loss
from rotref.regression import (
    l1_loss,
    modulated_5p_loss,
    modulated_8p_loss,
    smooth_l1_8p_loss,
    smooth_l1_loss,
)

__all__ = [
    "bcd_loss",
    "box_corners",
    "eel_loss",
    "gwd_loss",
    "iou_smooth_l1_loss",
    "kfiou_loss",
    "kld_loss",
    "l1_loss",
    "mgiou_loss",
    "modulated_5p_loss",
    "modulated_8p_loss",
    "nms",
    "order_corners",
    "pairwise_skew_iou",
    "pairwise_skew_iou_3d",
    "piou_loss",
    "probiou_loss",
    "skew_iou",
    "skew_iou_3d",
    "skew_iou_loss",
    "smooth_l1_8p_loss",
    "smooth_l1_loss",
]
