"""Time rotloss's label assigners against MMDetection's, on what MMRotate's shipped heads pass to them.

.venv-integrations/bin/python tools/mmrotate_assigners.py [PART OF A DETECTOR'S NAME]

The stock assigners get their IoU from rotloss too. A scene is four images of 1024 pixels.
"""

import ctypes
import sys
import time
from contextlib import redirect_stdout
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch

from rotbench.output import environment
from rotbench.output.formats import as_markdown
from rotbench.output.tables import Document, Table
from rotloss.integrations.mmcv import install

install()

with redirect_stdout(sys.stderr):  # they print as they load
    from mmengine import Config
    from mmengine.structures import InstanceData
    from mmrotate.registry import MODELS, TASK_UTILS
    from mmrotate.structures import RotatedBoxes
    from mmrotate.utils import register_all_modules

    register_all_modules()

SIZE, IMAGES, ROUNDS = 1024, 4, 3
RTMDET = "rotated_rtmdet/rotated_rtmdet_tiny-3x-dota.py"
CONFIGS = {
    "RTMDet, untrained": RTMDET,
    "RTMDet, close predictions": RTMDET,
    "RetinaNet": "rotated_retinanet/rotated-retinanet-rbox-le90_r50_fpn_1x_dota.py",
    "RetinaNet-HBB": "rotated_retinanet/rotated-retinanet-hbox-oc_r50_fpn_1x_dota.py",
}
Call = tuple[InstanceData, InstanceData]


def objects(count: int) -> InstanceData:
    """Make objects of the sizes of DOTA's vehicles and ships, with a median of 20 by 52 pixels."""
    short = 20 * (0.35 * torch.randn(count)).exp()
    long = short * (1.2 + 2.8 * torch.rand(count))
    x, y, turn = torch.rand(3, count)
    boxes = torch.stack([SIZE * x, SIZE * y, long, short, torch.pi * (turn - 0.5)], 1)
    return InstanceData(bboxes=RotatedBoxes(boxes), labels=torch.randint(15, (count,)))


def calls_of_head(model: Any, labels: list[InstanceData]) -> list[Call]:
    """Record the arguments that the head passes to its assigner.

    The feature maps have few channels, because their number does not matter.
    """
    head = MODELS.build(
        model.bbox_head | {"in_channels": 8, "feat_channels": 8, "train_cfg": model.train_cfg}
    )
    calls: list[Call] = []
    assign = _assigner(model, "rotloss").assign

    def record(found: InstanceData, truth: InstanceData, *_: Any) -> Any:
        calls.append((found, truth.clone()))
        return assign(found, truth)

    head.assigner.assign = record
    sides = [SIZE // stride for stride, _ in head.prior_generator.strides]
    with torch.no_grad():
        outputs = head.eval()([torch.randn(len(labels), 8, side, side) for side in sides])
        head.loss_by_feat(
            *outputs, labels, [dict.fromkeys(("img_shape", "pad_shape"), (SIZE, SIZE))] * len(labels)
        )
    return calls


def _assigner(model: Any, scope: str) -> Any:
    settings = model.train_cfg.assigner
    return TASK_UTILS.build(settings | {"type": settings.type.replace("mmdet", scope)})


def _as_if_trained(found: InstanceData, truth: InstanceData) -> None:
    boxes = truth.bboxes.tensor
    nearest = boxes[torch.cdist(found.priors[:, :2], boxes[:, :2]).argmin(1)]
    found.bboxes = nearest + torch.randn_like(nearest) * torch.tensor([2, 2, 3, 1.5, 0.05])


def _status_mib(field: str) -> float:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def _peak_mib(assigner: Any, call: Call) -> float:
    """Return the growth of resident memory during a call, on Linux."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _status_mib("VmRSS")
    assigner.assign(*call)
    return _status_mib("VmHWM") - before


def compare(model: Any, calls: list[Call]) -> list[str]:
    assigners = [_assigner(model, scope) for scope in ("mmdet", "rotloss")]
    seconds, chosen = [float("inf")] * 2, [torch.empty(0)] * 2
    for _ in range(ROUNDS):
        for side, assigner in enumerate(assigners):
            start = time.perf_counter()
            results = [assigner.assign(*call) for call in calls]
            seconds[side] = min(seconds[side], time.perf_counter() - start)
            chosen[side] = torch.cat([result.gt_inds for result in results])
    peaks = [_peak_mib(assigner, calls[0]) for assigner in assigners]
    return [
        *(f"{1000 * s:,.0f} ms" for s in seconds),
        f"{seconds[0] / seconds[1]:.1f}×",
        *(f"{peak:,.0f} MiB" for peak in peaks),
        f"{(chosen[0] != chosen[1]).sum():,} of {(chosen[0] > 0).sum():,}",
    ]


def main(part: str = "") -> None:
    torch.set_num_threads(1)
    rows = []
    for name, path in CONFIGS.items():
        for count in (400, 40) if part in name else ():
            torch.manual_seed(0)
            model = Config.fromfile(files("mmrotate") / ".mim/configs" / path).model
            calls = calls_of_head(model, [objects(count) for _ in range(IMAGES)])
            for call in calls if "close" in name else ():
                _as_if_trained(*call)
            rows.append([name, str(count), *compare(model, calls)])
    columns = [
        "detector",
        "objects",
        "stock",
        "rotloss",
        "speed-up",
        "stock memory",
        "rotloss",
        "positives that differ",
    ]
    note = f"Times are the best of {ROUNDS} for {IMAGES} images. Memory is the peak for one image."
    blocks = [environment.headline(environment.describe()), Table("Label assignment", columns, rows, note)]
    print(as_markdown(Document("mmrotate assigners", blocks)), end="")


if __name__ == "__main__":
    main(*sys.argv[1:2])
