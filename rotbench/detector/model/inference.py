"""Detections on whole images: tile, predict, put the tiles together, and suppress duplicates."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import rotloss
from rotbench.annotations.records import Floats
from rotbench.detector.data.samples import Pixels
from rotbench.detector.data.tiles import cut, origins, scaled
from rotbench.detector.model.coding import as_quads
from rotbench.detector.model.network import RSDet
from rotbench.detector.recipe import Recipe
from rotbench.scoring.protocols import NMS_IOU

MIN_SCORE = 0.05
_MAX_CANDIDATES = 10_000  # of one tile, before suppression


class Found(NamedTuple):
    quads: Floats  # (N, 8)
    classes: np.ndarray
    scores: np.ndarray


def _suppress(shapes: Tensor, classes: Tensor, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    kept = rotloss.nms(shapes, scores, NMS_IOU, classes)
    return shapes[kept], classes[kept], scores[kept]


def _in_tile(model: RSDet, pixels: Pixels, room: tuple[float, float]) -> tuple[Tensor, Tensor, Tensor]:
    """Detect objects in one tile. `room` is the extent of the image, beyond which the tile is black."""
    stage = model(torch.tensor(pixels, device=model.device)[None])[-1]
    scores = stage.logits[0].sigmoid()
    rows, classes = (scores > MIN_SCORE).nonzero(as_tuple=True)
    scores, top = scores[rows, classes].topk(min(len(rows), _MAX_CANDIDATES))
    shapes = stage.shapes(torch.zeros_like(top), rows[top])
    sane = (shapes.abs() < 1e6).all(1)  # a run that is blowing up must still give files that can be read
    centres = as_quads(shapes).unflatten(1, (4, 2)).mean(1)
    sane &= (centres <= centres.new_tensor(room)).all(1)
    return _suppress(shapes[sane], classes[top][sane], scores[sane])


@torch.no_grad()
def detect(model: RSDet, pixels: Pixels, recipe: Recipe) -> Found:
    parts, (height, width, _) = [], pixels.shape
    for x, y in origins(width, height, recipe):
        tile, scale = scaled(cut(pixels, x, y, recipe.tile), recipe.size), recipe.size / recipe.tile
        shapes, classes, scores = _in_tile(model, tile, ((width - x) * scale, (height - y) * scale))
        quads = as_quads(shapes.double()) * (recipe.tile / recipe.size)
        parts.append((quads + quads.new_tensor([x, y] * 4), classes, scores))
    merged = parts[0] if len(parts) == 1 else _suppress(*map(torch.cat, zip(*parts, strict=True)))
    return Found(*(column.cpu().numpy() for column in merged))
