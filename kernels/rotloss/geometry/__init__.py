"""Exact geometry of boxes: overlap, IoU, suppression and the order of corners."""
