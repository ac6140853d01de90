"""What label assignment and Fast-NMS need, with no N×M matrix: lists of pairs, and choices among them."""

from rotloss.assignment.groups import best_in_groups, rank_in_groups
from rotloss.assignment.pairs import overlapping_pairs, points_in_boxes
from rotloss.assignment.suppression import fast_nms

__all__ = ["best_in_groups", "fast_nms", "overlapping_pairs", "points_in_boxes", "rank_in_groups"]
