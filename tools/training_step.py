"""Time Ultralytics' training step, assigner and NMS with and without `accelerate`, for results/.

    .venv-integrations/bin/python -m tools.training_step [step] [assigner] [nms]

It runs on one thread and counts processor time, so other work on the machine disturbs it little.
Given some of the parts, it only prints them.
"""

import sys
import time
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from rotbench.boxes import crowds
from rotbench.boxes.families import generator
from rotbench.checks.memory import peak_bytes
from rotbench.output import environment
from rotbench.timing.report import duration
from tests.rotloss.integrations.frameworks import prepare_ultralytics

IMAGES, CLASSES, COUNTS = 4, 15, (400, 40)
Work = Callable[[], Any]
tensor = partial(torch.tensor, dtype=torch.float32)


def compare(stock: Work, ours: Work, rounds: int, repeats: int = 1) -> tuple[float, float]:
    """Time both functions in turn, and return their median seconds.

    The accelerated one runs `repeats` times per round.
    """

    def seconds(work: Work) -> float:
        start = time.process_time()
        work()
        return time.process_time() - start

    ours()
    times = [(seconds(stock), median(seconds(ours) for _ in range(repeats))) for _ in range(rounds)]
    before, after = map(median, zip(*times, strict=True))
    return before, after


def cell(before: float, after: float) -> str:
    return (
        f"{duration(before)} → {duration(after)}, **{before / after:.{0 if before > 10 * after else 2}f}×**"
    )


def labels(count: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return boxes, classes, and a mask of the rows that are not padding.

    An image has `count` objects, give or take a quarter.
    """
    rng, counts = generator(0, "crowd"), (count * torch.linspace(0.75, 1.25, IMAGES)).round().long()
    present = torch.arange(int(counts[-1])) < counts[:, None]
    boxes = tensor(np.stack([crowds.objects(rng, present.shape[1]) for _ in range(IMAGES)]))
    return boxes * present[..., None], tensor(rng.integers(0, CLASSES, (*present.shape, 1))), present


def step(name: str, count: int, shares: list[float]) -> str:
    """Time the forward pass, the loss, the backward pass and SGD, with and without `accelerate`."""
    from ultralytics import YOLO
    from ultralytics.cfg import get_cfg
    from ultralytics.models.yolo.obb import OBBTrainer
    from ultralytics.nn.tasks import OBBModel

    from rotloss.integrations.ultralytics import accelerate

    torch.manual_seed(0)
    stock = OBBModel(f"{name}-obb.yaml", nc=CLASSES, verbose=False).train()
    stock.args = get_cfg()
    trainer = OBBTrainer.__new__(OBBTrainer)  # with no data to scan
    trainer.model, trainer.device = deepcopy(stock), torch.device("cpu")
    trainer.ema = SimpleNamespace(ema=trainer.model)
    accelerate(YOLO(f"{name}-obb.yaml")).callbacks["on_train_start"][0](trainer)
    boxes, classes, present = labels(count)
    batch = {
        "img": torch.rand(IMAGES, 3, crowds.SIDE, crowds.SIDE),
        "batch_idx": present.nonzero()[:, 0].float(),
        "cls": classes[present],
        "bboxes": boxes[present] / tensor([crowds.SIDE] * 4 + [1]),
    }

    def train(model: Any) -> None:
        model(batch)[0].sum().backward()
        torch.optim.SGD(model.parameters(), lr=1e-6).step()
        model.zero_grad()

    box_loss: list[Any] = []
    if hasattr(trainer.model.criterion, "bbox_loss"):
        trainer.model.criterion.bbox_loss.register_forward_pre_hook(lambda _, given: box_loss.append(given))
    before, after = compare(partial(train, stock), partial(train, trainer.model), 3)
    if box_loss:
        pred_dist, pred, *rest = (x.detach() if torch.is_tensor(x) else x for x in box_loss[-1])
        alone = partial(stock.criterion.bbox_loss, pred_dist, pred.requires_grad_(), *rest)
        shares.append(compare(lambda: None, lambda: alone()[0].backward(), 5)[1] / before)
    return cell(before, after)


def assigner(count: int) -> str:
    from ultralytics.utils.tal import RotatedTaskAlignedAssigner

    from rotloss.integrations.ultralytics.assigner import accelerate_assigner

    rng, (boxes, classes, present) = generator(0, "predictions"), labels(count)
    predictions = tensor(np.stack([crowds.predictions(rng) for _ in range(IMAGES)]))
    scores, points = tensor(rng.random((*predictions.shape[:2], CLASSES))), tensor(crowds.anchors()[:, :2])
    inputs = scores, predictions, points, classes, boxes, present[..., None].float()
    pair = [RotatedTaskAlignedAssigner(10, CLASSES, alpha=0.5) for _ in range(2)]
    accelerate_assigner(pair[1], torch.device("cpu"))
    stock, ours = (partial(one, *inputs) for one in pair)
    torch.testing.assert_close(ours(), stock())
    memory = " → ".join(f"{peak_bytes(work, 'cpu') / 2**20:,.0f}" for work in (stock, ours))
    return f"{cell(*compare(stock, ours, 3 if count > 100 else 15, 5))}; {memory} MiB"


def nms(count: int) -> str:
    """Time a validator's work on a network output in which ten anchors have found each object."""
    from ultralytics.utils import nms as library

    from rotloss.integrations.ultralytics.nms import accelerate_nms

    rng, (boxes, classes, present) = generator(0, "detections"), labels(count)
    raw = torch.zeros(IMAGES, len(crowds.anchors()), 5 + CLASSES)
    for i, rows in enumerate(raw):
        found, label = boxes[i, present[i]].numpy(), classes[i, present[i]].long()
        at = torch.tensor(rng.choice(len(rows), 10 * len(found), replace=False))
        rows[at[:, None], [0, 1, 2, 3, -1]] = tensor(crowds.detections(rng, found))
        rows[at, 4 + label.flatten().repeat(10)] = tensor(0.1 + 0.9 * rng.random(len(at)))
    raw = raw.mT.contiguous()
    settings = {"nc": CLASSES, "multi_label": True, "rotated": True, "max_det": 1000, "max_time_img": 1e3}

    def stock() -> Any:
        return library.non_max_suppression(raw, 0.01, 0.7, **settings)

    runner = SimpleNamespace(device="cpu", postprocess=stock)
    accelerate_nms(runner)
    torch.testing.assert_close(runner.postprocess(), stock())
    return cell(*compare(stock, runner.postprocess, 1 if count > 100 else 15, 5))


def main(parts: list[str]) -> None:
    torch.set_num_threads(1)
    np.empty(2**25 - 2**16, np.uint8)  # glibc then keeps freed memory, as it does in the middle of training
    shares: list[float] = []
    rows: list[tuple[str, str, Callable[[int], str]]] = [
        ("step", "Whole training step, YOLO11n", partial(step, "yolo11n", shares=shares)),
        ("step", "Whole training step, YOLO26n", partial(step, "yolo26n", shares=shares)),
        ("assigner", "Label assignment", assigner),
        ("nms", "NMS, 10 candidates per object", nms),
    ]
    lines = [
        f"| Ultralytics, stock → accelerated | {COUNTS[0]} objects per image | {COUNTS[1]} |",
        "| --- | --- | --- |",
    ]
    for part, title, measure in rows:
        if part in parts or not parts:
            lines.append(f"| {title} | {' | '.join(map(measure, COUNTS))} |")
            print(lines[-1], flush=True)
    if not parts:
        where = environment.describe(packages=("ultralytics",))
        note = (
            f"Measured by `make results PARTS=step` on an {where['hardware']['cpu']}, as processor time "
            f"on one thread, with Ultralytics {where['versions']['ultralytics']}. A batch is {IMAGES} "
            f"images of {crowds.SIDE} pixels. Their labels are generated, and their number varies by a "
            "quarter either way. "
            "A step's time is the median of three, and its ratio can differ by a fifth from run to run. "
            "The box loss alone is at most "
            f"{max(shares):.1%} of YOLO11n's stock step, so a faster loss hardly shortens training."
        )
        text = "\n".join([*lines, "", note, ""])
        (Path(__file__).parent.parent / "results/training-step.md").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    with prepare_ultralytics():
        main(sys.argv[1:])
