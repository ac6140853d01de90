"""Move detections on tiles back into their whole images."""

import re
from typing import NamedTuple

import numpy as np
import torch

import rotloss
from rotbench.annotations.records import Floats, Indices

_TILE_NAME = re.compile(r"(.+)__(\d+(?:\.\d+)?)__(\d{1,9})___(\d{1,9})(?:\.[a-z]+)?", re.IGNORECASE)
_MAX_SCALE = 16  # DOTA's tools name a tile after its scale; MMRotate and Ultralytics, after its side


class TilePosition(NamedTuple):
    image: str
    scale: float  # the factor by which the image was resized before the tile was cut
    x: int
    y: int
    side: float | None  # tiles of several sizes may start at one place


def parse_tile(name: str) -> TilePosition | None:
    """Parse a name such as P0001__0.5__824___0 or P0001__1024__824___0."""
    if not (match := _TILE_NAME.fullmatch(name)) or not (middle := float(match[2])):
        return None
    scale, side = (middle, None) if middle <= _MAX_SCALE else (1, middle)
    return TilePosition(match[1], scale, int(match[3]), int(match[4]), side)


def in_whole_images(corners: Floats, tiles: list[TilePosition | None], tile_of_row: Indices) -> Floats:
    places = np.array([(tile.x, tile.y, tile.scale) if tile else (0, 0, 1) for tile in tiles])[tile_of_row]
    return (corners + np.tile(places[:, :2], 4)) / places[:, 2:]


def without_duplicates(
    corners: Floats, images: Indices, classes: Indices, scores: Floats, iou: float
) -> Indices:
    """Return the rows that NMS keeps. Equal scores are ranked by coordinates, so row order has no effect."""
    centres = corners[:, 1::2].sum(axis=1), corners[:, 0::2].sum(axis=1)
    order = np.lexsort((*corners.T[::-1], *centres, images))
    kept = []
    for rows in np.split(order, np.flatnonzero(np.diff(images[order])) + 1):
        shapes, kinds, confidence = (torch.from_numpy(column[rows]) for column in (corners, classes, scores))
        kept.append(rows[rotloss.nms(shapes, confidence, iou, kinds).numpy()])
    return np.concatenate(kept)
