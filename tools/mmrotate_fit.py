"""Check that the papers' detectors learn: each must fit eight SSDD images to an AP50 of 0.9.

.venv-integrations/bin/python tools/mmrotate_fit.py SSDD/train > results/mmrotate-fit.md

The folder holds `images` and `labelTxt`, with labels in DOTA's format. The exit status is 1 if a run misses.
"""

import argparse
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import rotloss
from rotbench.output import environment
from rotbench.output.formats import as_markdown
from rotbench.output.tables import Document, Table
from rotbench.scoring import Detections, Labels, Scores, score
from rotloss.integrations.mmcv import install

install()

with redirect_stdout(sys.stderr):  # They print as they load.
    from mmengine import Config
    from mmengine.dataset import Compose, pseudo_collate
    from mmrotate.datasets import DOTADataset
    from mmrotate.registry import MODELS
    from mmrotate.structures import QuadriBoxes
    from mmrotate.utils import register_all_modules

    register_all_modules()

CONFIGS = Path(__file__).parents[1] / "configs"
DESIGNS = ("eel_retinanet", "eel_r3det", "modulated_5p_faster_rcnn", "modulated_8p_faster_rcnn")
IMAGES, IMAGE_SIZE, BATCH_SIZE, CHANNELS, LEARNING_RATE, TARGET = 8, 256, 2, 32, 2e-3, 0.9
NARROWEST_SHIP = 16  # In pixels of the original images, which are about 500 pixels wide.
Record = dict[str, Any]


def corners_of(record: Record) -> Tensor:
    return torch.tensor([instance["bbox"] for instance in record["instances"]])


def upright_boxes(corners: Tensor) -> Tensor:
    return QuadriBoxes(corners).convert_to("hbox").convert_to("qbox").tensor


def choose_images(folder: Path) -> list[Record]:
    """Return the first images whose ships survive shrinking, and cannot all be found by upright boxes."""
    dataset = DOTADataset(
        ann_file=str(folder / "labelTxt"),
        data_prefix={"img_path": str(folder / "images")},
        img_suffix="jpg",
        metainfo={"classes": ("ship",)},
        lazy_init=True,
    )
    chosen = []
    for record in sorted(dataset.load_data_list(), key=lambda record: record["img_id"]):
        if record["instances"] and len(chosen) < IMAGES:
            corners = corners_of(record)
            wide = QuadriBoxes(corners).convert_to("rbox").tensor[:, 2:4].min() >= NARROWEST_SHIP
            if wide and rotloss.skew_iou(corners, upright_boxes(corners)).min() < 0.5:
                chosen.append(record)
    return chosen


def shrink(model: Any) -> None:
    """Make the network small. Its anchors, assigners, coders and losses stay as the config has them."""
    model.backbone.update(depth=18, stem_channels=16, base_channels=16, frozen_stages=-1, init_cfg=None)
    model.backbone.norm_cfg = {"type": "GN", "num_groups": 4}
    model.neck.update(in_channels=[16, 32, 64, 128], out_channels=CHANNELS)
    narrow = {"in_channels": CHANNELS, "feat_channels": CHANNELS}
    if "roi_head" in model:
        model.rpn_head.update(narrow)
        model.roi_head.bbox_roi_extractor.out_channels = CHANNELS
        model.roi_head.bbox_head.update(in_channels=CHANNELS, fc_out_channels=128, num_classes=1)
        model.train_cfg.rcnn.sampler.num = 64
        for proposals in (model.train_cfg.rpn_proposal, model.test_cfg.rpn):
            proposals.update(nms_pre=200, max_per_img=200)
        return
    for head in (
        [model.bbox_head] if "bbox_head" in model else [model.bbox_head_init, *model.bbox_head_refine]
    ):
        head.update(narrow, stacked_convs=2, num_classes=1)
        if "frm_cfg" in head:
            head.frm_cfg.feat_channels = CHANNELS


def load(loader: Any, records: list[Record]) -> list[Record]:
    """Pass the images through the config's own pipeline, at a small size and without flips."""
    steps = [step for step in loader.dataset.pipeline if "RandomFlip" not in step.type]
    for step in steps:
        if "Resize" in step.type:
            step.scale = (IMAGE_SIZE, IMAGE_SIZE)
    pipeline = Compose(steps)
    return [pipeline(dict(record)) for record in records]


def batches(samples: list[Record]) -> Iterator[Record]:
    while True:
        for chosen in torch.randperm(len(samples)).split(BATCH_SIZE):
            yield pseudo_collate([samples[i] for i in chosen])


def train(model: Any, samples: list[Record], steps: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, steps, cycle_momentum=False)
    model.train()
    for _, batch in zip(range(steps), batches(samples), strict=False):
        loss, _ = model.parse_losses(model(**model.data_preprocessor(batch, True), mode="loss"))
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 35, error_if_nonfinite=True)
        optimizer.step()
        schedule.step()


def score_boxes(records: list[Record], boxes: list[Tensor], confidences: list[Tensor]) -> Scores:
    """Score each image's boxes against its labelled corners, at the original size."""

    def rows(per_image: list[Tensor]) -> dict[str, Any]:
        images = [image for image, part in enumerate(per_image) for _ in part]
        return {"images": images, "classes": [0] * len(images), "boxes": torch.cat(per_image)}

    labels = Labels(**rows([corners_of(record) for record in records]))
    return score(Detections(**rows(boxes), scores=torch.cat(confidences)), labels)


@torch.no_grad()
def evaluate(model: Any, samples: list[Record], records: list[Record]) -> Scores:
    model.eval()
    results = [model.test_step(pseudo_collate([sample]))[0].pred_instances for sample in samples]
    return score_boxes(records, [result.bboxes for result in results], [result.scores for result in results])


def fit(design: str, records: list[Record], steps: int, seed: int) -> tuple[Scores, Scores]:
    """Return the scores before and after training."""
    config = Config.fromfile(CONFIGS / f"{design}_dota.py")
    shrink(config.model)
    torch.manual_seed(seed)
    model = MODELS.build(config.model)
    model.init_weights()
    validation = load(config.val_dataloader, records)
    before = evaluate(model, validation, records)
    train(model, load(config.train_dataloader, records), steps)
    return before, evaluate(model, validation, records)


def describe_method(records: list[Record], steps: int) -> str:
    upright = [upright_boxes(corners_of(record)) for record in records]
    control = score_boxes(records, upright, [torch.ones(len(boxes)) for boxes in upright])
    names = ", ".join(record["img_id"] for record in records)
    return (
        "Each detector is scored by DOTA's rules on the images that it was trained on, so this shows that it "
        f"learns, and not how well it generalises. The images are {names} of RBox-SSDD (Zhang et al., Remote "
        f"Sensing 13(18):3690, 2021), with {sum(map(len, upright))} ships. They are the first whose ships "
        f"are all at least {NARROWEST_SHIP} pixels wide, and in which an upright box misses at least one "
        f"ship. Perfect upright boxes reach an AP50 of {control.map50:.3f}. The backbone is a ResNet-18 of a "
        "quarter of the width, with random weights and group normalisation, and the heads have "
        f"{CHANNELS} channels. Training is {steps} steps of AdamW on {BATCH_SIZE} images of {IMAGE_SIZE} "
        f"pixels, with a peak learning rate of {LEARNING_RATE}, in onedl-mmrotate "
        f"{version('onedl-mmrotate')}."
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="SSDD's training folder")
    parser.add_argument("--design", action="append", choices=DESIGNS, help="run only this design")
    parser.add_argument("--steps", type=int, default=600, help="training steps per run (default: 600)")
    parser.add_argument("--seeds", type=int, default=1, help="runs per design (default: 1)")
    options = parser.parse_args()
    if min(options.steps, options.seeds) < 1:
        parser.error("--steps and --seeds must be at least 1")
    if not all((options.folder / name).is_dir() for name in ("images", "labelTxt")):
        parser.error(f"{options.folder} must hold the folders images and labelTxt")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    records = choose_images(options.folder)
    if len(records) < IMAGES:
        parser.error(f"{options.folder} has only {len(records)} suitable images, and {IMAGES} are needed")
    rows, passed = [], 0
    for design in options.design or DESIGNS:
        for seed in range(options.seeds):
            start = time.process_time()
            before, after = fit(design, records, options.steps, seed)
            figures = [f"{value:.3f}" for value in (before.map50, after.map50, after.map75)]
            rows.append([design, str(seed), *figures, f"{time.process_time() - start:.0f} s"])
            print(*rows[-1], file=sys.stderr)
            passed += after.map50 >= TARGET
    title = f"{passed} of {len(rows)} runs fit {IMAGES} images to an AP50 of {TARGET}"
    columns = ["design", "seed", "AP50 untrained", "AP50", "AP75", "CPU time"]
    table = Table(title, columns, rows, describe_method(records, options.steps))
    print(
        as_markdown(Document("mmrotate fit", [environment.headline(environment.describe()), table])), end=""
    )
    return int(passed < len(rows))


if __name__ == "__main__":
    sys.exit(main())
