"""Building blocks for label assignment and Fast-NMS, which work on lists of pairs instead of N×M matrices."""

from rotloss.assignment.groups import best_in_groups, rank_in_groups
from rotloss.assignment.pairs import overlapping_pairs, points_in_boxes
from rotloss.assignment.suppression import fast_nms

__all__ = ["best_in_groups", "fast_nms", "overlapping_pairs", "points_in_boxes", "rank_in_groups"]
