"""The losses as their papers write them, in float64 NumPy, and exact SkewIoU.

Every loss returns one value per pair. With ``xp=torch`` the same lines run on tensors, in their
own dtype, under autograd. ``held`` is the prediction at which a loss's constants are taken (the
least side, the frame of a pixel grid); fix it to compare with finite differences.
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
