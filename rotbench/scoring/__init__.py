"""Average precision of rotated detections, by the rules of DOTA's Task 1."""

from rotbench.scoring.files import Task1, read_task1
from rotbench.scoring.precision import THRESHOLDS, ClassScore, Detections, Labels, Scores, score

__all__ = ["THRESHOLDS", "ClassScore", "Detections", "Labels", "Scores", "Task1", "read_task1", "score"]
