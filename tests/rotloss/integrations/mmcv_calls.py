"""Calls of `mmcv.ops` on ordinary boxes. Where mmcv is compiled, this records what its CPU operators return:

python -m tests.rotloss.integrations.mmcv_calls
"""

import json
from itertools import product
from pathlib import Path

import numpy
import torch

RECORDED = Path(__file__).parents[2] / "data/mmcv_values.json"


def uniform(seed, low, high, *shape):
    """NumPy promises that this generator's stream never changes."""
    return torch.tensor(numpy.random.RandomState(seed).uniform(low, high, shape), dtype=torch.float32)


def boxes(seed, count, spread=60):
    return uniform(seed, [0, 0, 15, 8, -3], [spread, spread, 60, 30, 3], count, 5)


def corners(seed, count, spread=60):
    """Of rectangles: on other quadrilaterals mmcv's IoU is wrong."""
    x, y, w, h, turn = boxes(seed, count, spread).T[..., None]
    along, across = w * torch.tensor([0.5, -0.5, -0.5, 0.5]), h * torch.tensor([0.5, 0.5, -0.5, -0.5])
    cos, sin = turn.cos(), turn.sin()
    return torch.stack([x + along * cos - across * sin, y + along * sin + across * cos], -1).flatten(1)


def upright(seed, count):
    box = boxes(seed, count)
    return torch.cat([box[:, :2], box[:, :2] + box[:, 2:4]], 1)


def with_gradient(function, *shape):
    return with_gradients(function, uniform(0, -1, 1, *shape))


def with_gradients(function, *inputs):
    output = function(*(x.requires_grad_() for x in inputs))
    output.backward(uniform(1, -1, 1, *output.shape))
    return torch.cat([output.detach().flatten(), *(x.grad.flatten() for x in inputs)])


def rotated_regions():
    """Return regions for two maps of 7 by 9 cells, at a stride of 4."""
    angles = torch.arange(-4, 8) * torch.pi / 4
    turned = torch.cat([uniform(10, [0, 0, 6, 3], [36, 28, 40, 20], 12, 4), angles[:, None]], 1)
    special = [
        [0, 0, 16, 16, 0],  # on the first corner, with samples exactly at the limit
        [36, 28, 16, 16, 0],  # on the last corner
        [18, 14, 90, 70, 0.3],  # larger than the map
        [-60, 10, 10, 10, 1],  # outside the map
        [13, 9, 2, 1, 2],  # smaller than a cell
        [13, 9, 0, 7, 0.5],  # without width
    ]
    regions = torch.cat([turned, boxes(11, 4, 30) / torch.tensor([1, 1, 2, 2, 1]), torch.tensor(special)])
    return torch.cat([torch.arange(len(regions))[:, None] % 2, regions], 1)


def rotated_roi_align_calls(roi_align_rotated):
    found = {}
    for ratio, aligned, clockwise in product((0, 2), (True, False), (True, False)):
        settings = ((2, 3), 1 / 4, ratio, aligned, clockwise)
        found[f"roi_align_rotated, {ratio=}, {aligned=}, {clockwise=}"] = with_gradient(
            lambda x, s=settings: roi_align_rotated(x, rotated_regions(), *s), 2, 1, 7, 9
        )
    return found


def s2anet_calls(ops):
    found = {}
    # Offsets of zero put samples exactly on cells and on the border, where the gradient has kinks.
    for name, reach, steps, size in (
        ("offsets of zero", 0, (1, 1, 1), (3, 4)),
        ("offsets past the border", 3, (1, 1, 1), (3, 4)),
        ("stride and dilation", 0, ((2, 1), (1, 2), (1, 2)), (2, 4)),
    ):
        features, weight = uniform(0, -1, 1, 1, 2, 3, 4), uniform(12, -1, 1, 2, 2, 3, 3)
        found[f"deform_conv2d, {name}"] = with_gradients(
            lambda *inputs, s=steps: ops.deform_conv2d(*inputs, *s),
            features,
            uniform(13, -reach, reach, 1, 18, *size),
            weight,
        )
    features, offset = uniform(0, -1, 1, 2, 2, 3, 3), uniform(13, -2, 2, 2, 16, 2, 2)
    weight, mask = uniform(12, -1, 1, 2, 1, 2, 2), uniform(14, 0, 1, 2, 8, 2, 2)
    found["deform_conv2d, groups"] = with_gradients(
        lambda *inputs: ops.deform_conv2d(*inputs, 1, 0, 1, 2, 2),
        *(x.clone() for x in (features, offset, weight)),
    )
    inputs = features, offset.round(), mask, weight, uniform(15, -1, 1, 2)
    found["modulated_deform_conv2d"] = with_gradients(
        lambda *inputs: ops.modulated_deform_conv2d(*inputs, 1, 0, 1, 2, 2), *inputs
    )
    places = uniform(16, 0, 1, 8, 3).argsort(0).int().view(2, 2, 2, 3) + 1
    found["active_rotated_filter"] = with_gradient(
        lambda x: ops.active_rotated_filter(x, places), 2, 2, 2, 2, 2
    )
    return found


def calls(ops):
    found = {}
    scores, labels = uniform(2, 0, 1, 80), uniform(3, 0, 3, 80).long()
    for kind, make in (("rotated", boxes), ("quadri", corners)):
        iou, nms = getattr(ops, f"box_iou_{kind}"), getattr(ops, f"nms_{kind}")
        a, b, many = make(4, 8, 30), make(5, 8, 30), make(6, 80, 120)
        for mode in ("iou", "iof"):
            found[f"{kind} {mode}"] = iou(a, b[:6], mode)
            found[f"{kind} {mode}, aligned"] = iou(a, b, mode, True)
        found[f"{kind} iou, with scores"] = iou(torch.cat([a, scores[:8, None]], 1), b[:3])
        found[f"{kind} iou, empty"] = iou(a[:0], b)
        found[f"{kind} nms"] = nms(many, scores, 0.1)[1]
        found[f"{kind} nms, with labels"] = nms(many, scores, 0.3, labels)[1]
        settings = {"type": f"nms_{kind}", "iou_threshold": 0.1}
        found[f"{kind} batched_nms"] = ops.batched_nms(many, scores, labels, settings)[1]
    found["rotated iou, anticlockwise"] = ops.box_iou_rotated(boxes(4, 8), boxes(5, 3), clockwise=False)
    found["rotated nms, anticlockwise"] = ops.nms_rotated(boxes(6, 80, 120), scores, 0.1, clockwise=False)[1]
    for offset in (0, 1):
        found[f"nms, offset {offset}"] = ops.nms(upright(7, 80), scores, 0.3, offset, 0.1)[1]

    rois = torch.cat([labels[:4, None] % 2, upright(8, 4) / 1.5 - 12], 1)  # some reach past the map
    for ratio, aligned in ((0, True), (2, False)):
        layer = ops.RoIAlign((2, 3), 1 / 8, ratio, aligned=aligned)
        found[f"RoIAlign, {aligned=}"] = with_gradient(lambda x, f=layer: f(x, rois), 2, 2, 5, 6)
    for points, height, width in ((1, 4, 6), (5, 4, 6), (5, 1, 1)):
        under = boxes(9, 2 * height * width, 12 * width) - torch.tensor([12, 12, 0, 0, 0]) * (width > 1)
        found[f"feature alignment, {points} of {height} x {width}"] = with_gradient(
            lambda x, b=under, p=points: ops.rotated_feature_align(x, b, 1 / 8, p), 2, 2, height, width
        )
    layer = ops.RoIAlignRotated(2, 1 / 4, 1, clockwise=True)
    found["RoIAlignRotated"] = with_gradient(lambda x: layer(x, rotated_regions()[:4]), 2, 3, 4, 5)
    return found | rotated_roi_align_calls(ops.roi_align_rotated) | s2anet_calls(ops)


def recorded():
    entries = json.loads(RECORDED.read_text())
    del entries["source"]
    return {name: torch.tensor(entry["values"]).view(entry["shape"]) for name, entry in entries.items()}


def record():
    import mmcv.ops

    lines = [f'"source": "the CPU operators of mmcv {mmcv.__version__}"']
    for name, values in calls(mmcv.ops).items():
        numbers = [round(x, 6) for x in values.flatten().tolist()]
        lines.append(f'"{name}": {json.dumps({"shape": values.shape, "values": numbers})}')
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record()
