"""The values of `speed --call` that time work on boxes other than a loss. geometry.py runs them."""

from typing import NamedTuple


class Geometry(NamedTuple):
    title: str
    scenes: tuple[str, ...]
    batches: tuple[int, ...]  # by default
    largest_batch: int
    unit: str = "pairs"  # what its throughput counts
    power: int = 2  # a batch of N is N**power of those


GEOMETRY = {
    "pairwise": Geometry("N×N exact IoU", ("scattered", "crowded"), (1000,), 20_000),
    "nms": Geometry("Rotated NMS at IoU 0.5", ("scattered", "clustered"), (2000, 30_000), 10**6, "boxes", 1),
}
