"""Compute the average precision of rotated detections by the rules of DOTA, MMRotate or COCO."""

from rotbench.scoring.files import Task1, read_task1
from rotbench.scoring.precision import THRESHOLDS, ClassScore, Detections, Labels, Scores, score
from rotbench.scoring.protocols import PROTOCOLS, Protocol

__all__ = [
    "PROTOCOLS",
    "THRESHOLDS",
    "ClassScore",
    "Detections",
    "Labels",
    "Protocol",
    "Scores",
    "Task1",
    "read_task1",
    "score",
]
