"""Average precision of rotated detections, by the rules of DOTA's Task 1."""

from rotbench.scoring.precision import THRESHOLDS, ClassScore, Detections, Labels, Scores, score
from rotbench.scoring.task1 import Task1, read_task1

__all__ = ["THRESHOLDS", "ClassScore", "Detections", "Labels", "Scores", "Task1", "read_task1", "score"]
