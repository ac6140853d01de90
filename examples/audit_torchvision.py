"""torchvision's rotated IoU as a loss, to audit:

rotbench verify --loss examples/audit_torchvision.py:loss --like skew_iou
"""

import math

import torch
from torch import Tensor
from torchvision.ops import box_iou


def loss(pred: Tensor, target: Tensor) -> Tensor:
    # It counts degrees the other way round, and compares all pairs, so take the diagonal in small blocks.
    degrees = pred.new_tensor([1, 1, 1, 1, -180 / math.pi])
    blocks = zip((pred * degrees).split(16), (target * degrees).split(16), strict=True)
    return 1 - torch.cat([box_iou(a, b, fmt="cxcywhr").diagonal() for a, b in blocks])
