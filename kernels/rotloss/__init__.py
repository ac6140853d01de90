"""Losses for rotated boxes, each one fused kernel for value and gradient, on GPU and CPU.

A box is (cx, cy, w, h, θ), with θ in radians and the w side along (cos θ, sin θ). Every loss is

    <name>_loss(pred, target, *, anchor=None, weight=None, reduction="mean",
                avg_factor=None, backend=None, ...)

- pred, target: (..., 5) decoded boxes, never deltas. Each gets a gradient if it requires one.
  `target` and `anchor` may have any shape that broadcasts to `pred`'s.
- anchor: (..., 5). Its sides become the unit of the centre term, in losses that have one.
- weight: (...), (..., 1) or `pred`'s shape. A row of weight zero is skipped, whatever it holds.
- reduction: "mean" divides by `avg_factor`, if given, else by the number of rows; or "sum" or "none".
- backend: "triton" or "cpu"; by default it follows the device.
"""

from rotloss.formula.tracing.errors import FuseError
from rotloss.fusion import FusedLoss, fuse
from rotloss.geometry.corners import order_corners
from rotloss.geometry.iou import skew_iou, skew_iou_3d
from rotloss.geometry.nms import nms
from rotloss.geometry.pairwise import pairwise_skew_iou, pairwise_skew_iou_3d
from rotloss.losses.bcd import bcd_loss
from rotloss.losses.eel import eel_loss
from rotloss.losses.eight_parameter import modulated_8p_loss, smooth_l1_8p_loss
from rotloss.losses.five_parameter import l1_loss, modulated_5p_loss, smooth_l1_loss
from rotloss.losses.gwd import gwd_loss
from rotloss.losses.iou import iou_smooth_l1_loss, skew_iou_loss
from rotloss.losses.kfiou import kfiou_loss
from rotloss.losses.kld import kld_loss
from rotloss.losses.mgiou import mgiou_loss
from rotloss.losses.piou import piou_loss
from rotloss.losses.probiou import probiou_loss
from rotloss.roi_align import roi_align_rotated
from rotloss.scripting import make_scriptable

__all__ = [
    "FuseError",
    "FusedLoss",
    "bcd_loss",
    "cost_matrix",
    "eel_loss",
    "fuse",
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
    "roi_align_rotated",
    "skew_iou",
    "skew_iou_3d",
    "skew_iou_loss",
    "smooth_l1_8p_loss",
    "smooth_l1_loss",
]

# Last, since `nn` makes its classes from the names above.
from rotloss import assignment as assignment
from rotloss import conventions as conventions
from rotloss import nn as nn
from rotloss.assignment.costs import cost_matrix

make_scriptable(globals()[name] for name in __all__ if name != "cost_matrix")  # it takes a function
