"""Ultralytics' ProbIoU as a loss, to audit:

rotbench verify --loss examples/audit_ultralytics.py:loss --like probiou
"""

from torch import Tensor
from ultralytics.utils.metrics import probiou


def loss(pred: Tensor, target: Tensor) -> Tensor:
    return 1 - probiou(pred, target)
