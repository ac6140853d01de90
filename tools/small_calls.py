"""Time calls at the sizes of one image against their alternatives, and the other functions at three sizes.

Run it in the environment of tests/rotloss/integrations/install, which has powerboxes and Ultralytics.
"""

import math
from collections.abc import Callable
from functools import partial

import powerboxes
import torch
from torch import Tensor
from ultralytics.utils.metrics import probiou

import rotloss
from rotbench.output import environment
from rotbench.output.formats import as_markdown
from rotbench.output.tables import Document, Table
from rotbench.timing.clock import Work, interleave
from rotloss import assignment
from rotloss.conventions import convert
from rotloss.rectangles import least_area_rectangles

SIZES = (10, 1000, 100_000)


def scattered(count: int, side: float = 1024) -> Tensor:
    return torch.rand(count, 5) * torch.tensor([side, side, 80, 30, math.pi]) + torch.tensor([0, 0, 10, 8, 0])


def clustered(count: int) -> Tensor:
    """Return 20 detections of each object, on an image that is large enough for them."""
    objects = scattered(-(-count // 20), max(1024, 20 * count**0.5)).repeat(20, 1)[:count]
    return objects + torch.randn(count, 5) * torch.tensor([2, 2, 2, 1, 0.05])


def anchors(count: int) -> Tensor:
    """Return boxes on a grid, row by row, as a network predicts them."""
    boxes, side, index = scattered(count), math.ceil(count**0.5), torch.arange(count)
    boxes[:, :2] = torch.stack([index % side, index // side], 1) * 1024 / side
    return boxes


def microseconds(*works: Work, seconds: float = 0.5) -> list[float]:
    for work in works:
        work()
    samples = interleave({str(i): work for i, work in enumerate(works)}, seconds)
    return [1e6 * each.median for each in samples.values()]


def compared(call: str, work: Work, alternative: str, other_work: Work) -> list[str]:
    own, other = microseconds(work, other_work)
    return [call, f"{own:,.0f} µs", alternative, f"{other:,.0f} µs", f"{other / own:.2f}×"]


def nms_rows(scene: Callable[[int], Tensor], count: int) -> list[list[str]]:
    boxes, scores = scene(count).double(), torch.rand(count).double()
    in_degrees = (boxes * torch.tensor([1, 1, 1, 1, 180 / math.pi])).numpy()
    peers = {"powerboxes": powerboxes.rotated_nms, "powerboxes rtree": powerboxes.rtree_rotated_nms}
    works = {name: partial(peer, in_degrees, scores.numpy(), 0.5, 0.0) for name, peer in peers.items()}
    _, faster = min(zip(microseconds(*works.values(), seconds=0.1), works, strict=True))
    inputs = {"tensors": (boxes, scores), "arrays": (boxes.numpy(), scores.numpy())}
    return [
        compared(
            f"nms, {count} {scene.__name__}, {kind}", partial(rotloss.nms, *given, 0.5), faster, works[faster]
        )
        for kind, given in inputs.items()
    ]


def compiled_step(loss: Callable[[Tensor, Tensor], Tensor]) -> Work:
    compiled, target = torch.compile(loss), scattered(64)
    pred = (target + 1).requires_grad_()
    return lambda: torch.autograd.grad(compiled(pred, target), pred)


def against_alternatives() -> Table:
    rows = [row for scene in (clustered, scattered) for count in (100, 300) for row in nms_rows(scene, count)]
    for count in (10, 100_000):
        corners = convert(scattered(count), "radians", "corners").unflatten(1, (4, 2))
        works = partial(convert, corners, "corners", "le90"), partial(least_area_rectangles, corners)
        rows.append(compared(f"convert from corners, {count:,}", works[0], "plain PyTorch", works[1]))
    sets = scattered(5), anchors(1000)
    listed, dense = partial(assignment.overlapping_pairs, *sets), partial(rotloss.pairwise_skew_iou, *sets)
    rows.append(
        compared("overlapping_pairs, 5 × 1,000", listed, "matrix, nonzero", lambda: dense().nonzero())
    )
    step = compiled_step(lambda pred, target: rotloss.probiou_loss(pred, target))
    for name, loss in (
        ("compiled Ultralytics", lambda pred, target: (1 - probiou(pred, target)).mean()),
        ("compiled (a * b).sum()", lambda pred, target: (pred * target).sum()),
    ):
        rows.append(compared("compiled probiou and gradient, 64 pairs", step, name, compiled_step(loss)))
    return Table("Small calls", ["call", "time", "alternative", "its time", "speed-up"], rows)


def calls(count: int) -> dict[str, Work]:
    objects, boxes, grid, detections = scattered(5), scattered(count), anchors(count), clustered(count)
    scores, groups = torch.rand(count), torch.randint(15, (count,))
    return {
        "skew_iou": partial(rotloss.skew_iou, boxes, boxes + 1),
        "pairwise_skew_iou, 5 objects": partial(rotloss.pairwise_skew_iou, objects, grid),
        "cost_matrix of kld, 5 objects": partial(rotloss.cost_matrix, "kld", grid, objects),
        "overlapping_pairs, 5 objects": partial(assignment.overlapping_pairs, objects, grid),
        "points_in_boxes, 5 objects": partial(assignment.points_in_boxes, objects, grid[:, :2].contiguous()),
        "rank_in_groups": partial(assignment.rank_in_groups, scores, groups),
        "best_in_groups": partial(assignment.best_in_groups, scores, groups, 15),
        "nms": partial(rotloss.nms, detections, scores, 0.5),
        "fast_nms": partial(assignment.fast_nms, detections, scores, 0.5),
        "order_corners": partial(rotloss.order_corners, convert(boxes, "radians", "corners")),
    }


def at_three_sizes() -> Table:
    works = [calls(count) for count in SIZES]
    rows = [
        [name, *(f"{microseconds(each[name], seconds=0.1)[0]:,.0f} µs" for each in works)]
        for name in works[0]
    ]
    return Table("By the number of boxes", ["function", *(f"{count:,}" for count in SIZES)], rows)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    parts = [environment.headline(environment.describe()), against_alternatives(), at_three_sizes()]
    print(as_markdown(Document("small calls", parts)), end="")
