"""Ultralytics' filtering and Fast-NMS of rotated detections, for a whole batch at once."""

import inspect
from functools import cache, partial
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.testing import assert_close
from ultralytics.utils import nms

from rotloss.assignment.suppression import suppressed
from rotloss.integrations.ultralytics.replacing import Function, agrees, replacing

_UNDERSTOOD = {"prediction", "conf_thres", "iou_thres", "classes", "agnostic", "multi_label", "max_det", "nc"}
_UNDERSTOOD |= {"max_time_img", "max_nms", "max_wh", "rotated", "end2end", "return_idxs"}
_signature = cache(inspect.signature)


def _parse(stock: Function, *arguments: Any, **keywords: Any) -> SimpleNamespace:
    bound = _signature(stock).bind(*arguments, **keywords)
    bound.apply_defaults()
    return SimpleNamespace(**bound.arguments)


def _candidates(call: SimpleNamespace) -> tuple[Tensor, Tensor, Tensor]:
    """Return rows of (x, y, w, h, score, class, ..., θ), and the image and the anchor of each row."""
    end = 4 + call.nc if call.nc else call.prediction.shape[1]
    image, anchor = (call.prediction[:, 4:end].amax(1) > call.conf_thres).nonzero().unbind(1)
    rows = call.prediction[image, :, anchor]
    if not len(rows):
        return rows.new_zeros(0, 6 + rows.shape[1] - end, dtype=torch.float32), image, anchor
    if call.multi_label and end > 5:
        row, label = (rows[:, 4:end] > call.conf_thres).nonzero().unbind(1)
        rows, image, anchor = (x.index_select(0, row) for x in (rows, image, anchor))
    else:
        label = rows[:, 4:end].argmax(1)
    score = rows.gather(1, label[:, None] + 4)
    found = torch.cat([rows[:, :4], score, label[:, None].float(), rows[:, end:]], 1), image, anchor
    if call.classes is not None:
        found = _take(found, (label[:, None] == label.new_tensor(call.classes)).any(1).nonzero()[:, 0])
    return found


def _take(columns: Any, index: Tensor) -> Any:
    return tuple(column.index_select(0, index) for column in columns)


def _counts(image: Tensor, counted: Tensor, images: int) -> list[int]:
    return (
        image.new_zeros(images).scatter_add_(0, image, counted.long()).tolist()
        if len(image)
        else [0] * images
    )


def _ranking(rows: Tensor, most: int) -> Tensor:
    """Rank an image's rows. Equal scores, which are common in half precision, get the stock order."""
    order = rows[:, 4].argsort(descending=True)
    if len(rows) <= most:
        return order
    return order[:most][_ranking(rows[order[:most]], most)]


def detections(call: SimpleNamespace) -> Any:
    """Return the same detections as the stock function, but without its time limit."""
    (rows, image, anchor), images = _candidates(call), len(call.prediction)
    sizes = _counts(image, torch.ones_like(image), images) if images > 1 else [len(rows)]
    parts = zip(rows.split(sizes), accumulate(sizes, initial=0), strict=False)
    order = torch.cat([_ranking(part, call.max_nms) + start for part, start in parts])
    rows, image, anchor = _take((rows, image, anchor), order)
    # It parts the classes by moving them apart. Doing the same rounds the centres in the same way.
    centres = rows[:, :2] + rows[:, 5:6] * (0 if call.agnostic else call.max_wh)
    dropped = suppressed(
        torch.cat([centres, rows[:, 2:4], rows[:, -1:]], 1), call.iou_thres, image, "probiou"
    )
    counts = _counts(image, ~dropped, images)
    kept = _take((rows, anchor), dropped.byte().argsort(stable=True)[: sum(counts)])
    boxes, anchors = ([part[: call.max_det] for part in column.split(counts)] for column in kept)
    return (boxes, anchors) if call.return_idxs else boxes


def _scene(device: torch.device) -> Tensor:
    """Make three test images, with twelve detections around each of five objects. The last image is empty."""
    random = partial(torch.rand, generator=torch.Generator().manual_seed(0), device="cpu")
    objects = torch.cat([100 * random(3, 2, 5), 10 + 30 * random(3, 2, 5), 3 * random(3, 1, 5)], 1)
    boxes = objects.repeat(1, 1, 12) + random(3, 5, 60) * objects.new_tensor([[8], [8], [6], [6], [0.5]])
    scores = random(3, 3, 60) ** 3
    scores[2] = 0
    return torch.cat([boxes[:, :4], scores, boxes[:, 4:]], 1).to(device)


def _check(stock: Function, device: torch.device) -> None:
    if different := set(_signature(stock).parameters) ^ _UNDERSTOOD:
        raise TypeError(f"its parameters differ: {', '.join(sorted(different))}")
    for settings in (
        {"multi_label": True},
        {"agnostic": True, "classes": [0, 2], "max_nms": 25, "max_det": 9},
    ):
        arguments = {
            "conf_thres": 0.1,
            "iou_thres": 0.7,
            "nc": 3,
            "rotated": True,
            "max_time_img": 60,
        } | settings
        assert_close(
            detections(_parse(stock, _scene(device), **arguments)), stock(_scene(device), **arguments)
        )


def _suppress(stock: Function, prediction: Any, *arguments: Any, **keywords: Any) -> Any:
    first = prediction[0] if isinstance(prediction, (list, tuple)) else prediction  # and the raw outputs
    call = _parse(stock, first, *arguments, **keywords)
    if call.rotated and not call.end2end and first.shape[-1] != 6:  # end-to-end outputs need no NMS
        return detections(call)
    return stock(prediction, *arguments, **keywords)


def _postprocess(method: Function, *arguments: Any, **keywords: Any) -> Any:
    with replacing(nms, "non_max_suppression", _suppress):
        return method(*arguments, **keywords)


def accelerate_nms(runner: Any) -> None:
    """Replace the NMS of a validator or a predictor.

    The self-check compiles the kernel before Ultralytics starts its timers.
    """
    end_to_end = getattr(getattr(runner, "model", None), "end2end", False)
    if not end_to_end and not hasattr(runner, "rotloss_nms"):
        runner.rotloss_nms = agrees("NMS", lambda: _check(nms.non_max_suppression, runner.device))
        if runner.rotloss_nms:
            runner.postprocess = partial(_postprocess, runner.postprocess)
