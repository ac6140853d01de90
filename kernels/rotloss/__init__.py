"""Losses, IoU and NMS for rotated boxes, as compiled kernels for PyTorch on the CPU and the GPU.

A box is `(cx, cy, w, h, θ)`. The angle θ is in radians, and the `w` side points along `(cos θ, sin θ)`.
Lengths may be in any unit, such as pixels. Losses take decoded boxes, and not a detector's offsets.

Every loss is called as `rotloss.<name>_loss(pred, target, ...)`, and has these keyword arguments besides
its own parameters:

- `anchor`: Boxes of shape (..., 5). In losses that measure errors of the centre or the corners, the anchor's
  `(w, h)` is the unit of length. Without an anchor, the unit is the square root of the target's area.
- `weight`: One weight per pair, of shape (...) or (..., 1), or one per column, in the shape of `pred`. A pair
  with zero weight is skipped, even if it holds NaN.
- `reduction`: "mean" (the default), "sum" or "none".
- `avg_factor`: The number or tensor that "mean" divides by. The default is the number of pairs.
- `backend`: "cpu" or "triton". By default it follows the device of the boxes.

Every tensor that requires a gradient gets one, so detach a target that the model must not learn from.

Examples:
    >>> pred = torch.tensor([[54.0, 49, 70, 24, 0.1], [0, 0, 0, 0, 0]], requires_grad=True)
    >>> target = torch.tensor([[50.0, 50, 80, 20, 0.3], [0, 0, 0, 0, 0]])
    >>> loss = rotloss.kld_loss(pred, target, weight=torch.tensor([1.0, 0.0]), avg_factor=1)
    >>> loss.backward()
    >>> pred.grad[1]
    tensor([0., 0., 0., 0., 0.])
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

# These come last, because `nn` makes its classes from the names above.
from rotloss import assignment as assignment
from rotloss import conventions as conventions
from rotloss import nn as nn
from rotloss.assignment.costs import cost_matrix

make_scriptable(globals()[name] for name in __all__ if name != "cost_matrix")  # it takes a function
