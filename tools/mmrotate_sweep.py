"""Run loss, backward and prediction of every config that MMRotate ships, with no compiled operators.

.venv-integrations/bin/python tools/mmrotate_sweep.py [PART OF A NAME ...]

Each model has random weights and sees one small image. Nothing is downloaded.
"""

import logging
import re
import sys
import warnings
from collections import Counter
from contextlib import redirect_stdout
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch

from rotbench.output.formats import as_markdown
from rotbench.output.tables import Document, Table
from rotloss.integrations.mmcv import install

install()

with redirect_stdout(sys.stderr):  # they print as they load
    from mmdet.structures import DetDataSample
    from mmengine import Config
    from mmengine.model import revert_sync_batchnorm
    from mmengine.structures import InstanceData
    from mmrotate.registry import MODELS
    from mmrotate.structures import RotatedBoxes
    from mmrotate.utils import register_all_modules

    register_all_modules()

SHIPPED = Path(str(files("mmrotate") / ".mim/configs"))
MISSPELT = "rotated-retinanet-rbox-le135_r50_fpn_gwd_1x_dota.py"
COLLAPSING = "rotated-fcos-le90_r50_fpn_kld_1x_dota.py"
NOTE = (
    f"Two that run are adjusted, for reasons that have nothing to do with operators. {MISSPELT} names a base "
    f"file that does not exist, so its obb is read as rbox. {COLLAPSING} starts from sides above zero, "
    "since MMRotate's own KLD is NaN on the collapsed boxes of an untrained FCOS."
)
SIZE = 96
OBJECTS = [[36.0, 40, 44, 24, 0.1], [62, 60, 40, 30, -0.6]]


def _batch(config: Config) -> dict[str, list]:
    """Make a batch whose labels are corners, unless the config's pipeline converts them."""
    converts = "'rbox'" in str(config.train_dataloader)
    boxes = RotatedBoxes(torch.tensor(OBJECTS)).convert_to("rbox" if converts else "qbox")
    shapes = dict.fromkeys(("img_shape", "ori_shape"), (SIZE, SIZE))
    sample = DetDataSample(
        metainfo=shapes | {"scale_factor": (1, 1)},
        gt_instances=InstanceData(bboxes=boxes, labels=torch.zeros(len(boxes), dtype=torch.long)),
    )
    return {"inputs": [torch.randint(256, (3, SIZE, SIZE), dtype=torch.uint8)], "data_samples": [sample]}


def _forget_checkpoints(settings: Any) -> None:
    if isinstance(settings, dict):
        settings.pop("pretrained", None)
        if "Pretrained" in str(settings.get("init_cfg")):
            del settings["init_cfg"]
        settings = list(settings.values())
    for part in settings if isinstance(settings, list) else ():
        _forget_checkpoints(part)


def _load(path: Path) -> Config:
    if path.name != MISSPELT:
        return Config.fromfile(path)
    return Config.fromstring(path.read_text().replace("../", "mmrotate::").replace("-obb-", "-rbox-"), ".py")


def _run(path: Path) -> None:
    config = _load(path)
    settings = config.model
    _forget_checkpoints(settings)
    if "crop_size" in settings:
        settings.crop_size = (SIZE, SIZE)
    # An untrained model must find something, or NMS would not run.
    settings.test_cfg.get("rcnn", settings.test_cfg).score_thr = 0
    torch.manual_seed(0)
    model = revert_sync_batchnorm(MODELS.build(settings))
    model.init_weights()
    if path.name == COLLAPSING:
        torch.nn.init.constant_(model.bbox_head.conv_reg.bias, 2)
    loss, _ = model.parse_losses(model(**model.data_preprocessor(_batch(config), True), mode="loss"))
    loss.backward()
    if not all(
        x.isfinite().all() for x in [loss, *(p.grad for p in model.parameters() if p.grad is not None)]
    ):
        raise FloatingPointError("the loss or its gradient is not finite")
    with torch.no_grad():
        if not len(model.eval().test_step(_batch(config))[0].pred_instances):
            raise ValueError("nothing was predicted")


def _obstacle(path: Path) -> str:
    try:
        _run(path)
    except Exception as error:
        if operator := re.search(r"mmcv's operator (\w+?)(_forward)? ", str(error)):
            return f"needs {operator[1]}"
        cause = error.__cause__ or error.__context__ or error
        return f"{type(cause).__name__}: " + re.split(r"\. |\n", str(cause))[0]
    return ""


def main(parts: list[str]) -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    outcomes: dict[str, Counter[str]] = {}
    for path in sorted(SHIPPED.rglob("*.py")):
        name = path.relative_to(SHIPPED)
        if "_base_" not in name.parts and any(part in str(name) for part in parts or [""]):
            obstacle = _obstacle(path)
            print(name, obstacle or "runs", file=sys.stderr)
            outcomes.setdefault(name.parts[0], Counter())[obstacle] += 1
    rows = [
        [
            folder,
            "; ".join(f"{why} ({n})" for why, n in found.items() if why),
            f"{found['']} of {found.total()}",
        ]
        for folder, found in outcomes.items()
    ]
    total = sum(outcomes.values(), Counter())
    title = f"{total['']} of the {total.total()} configs of onedl-mmrotate {version('onedl-mmrotate')} run"
    table = Table(title, ["folder", "what stops the others", "run"], rows, NOTE, labels=2)
    print(as_markdown(Document("mmrotate sweep", [table])), end="")


if __name__ == "__main__":
    main(sys.argv[1:])
