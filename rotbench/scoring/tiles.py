"""Putting the detections on tiles back into their whole images."""

import re
from typing import NamedTuple

import numpy as np
import torch

import rotloss
from rotbench.annotations.records import Floats, Indices

_TILE_NAME = re.compile(r"(.+)__(\d+(?:\.\d+)?)__(\d{1,9})___(\d{1,9})(?:\.[a-z]+)?", re.IGNORECASE)
_MAX_SCALE = 16  # DOTA's tools name a tile after its scale; MMRotate and Ultralytics, after its side


class Tile(NamedTuple):
    image: str
    scale: float  # of the image that it was cut from
    x: int
    y: int
    side: float | None  # tiles of several sizes may start at one place


def parse_tile(name: str) -> Tile | None:
    """Parse a name such as P0001__0.5__824___0 or P0001__1024__824___0."""
    if not (found := _TILE_NAME.fullmatch(name)) or not (middle := float(found[2])):
        return None
    scale, side = (middle, None) if middle <= _MAX_SCALE else (1, middle)
    return Tile(found[1], scale, int(found[3]), int(found[4]), side)


def in_whole_images(corners: Floats, tiles: list[Tile | None], tile_of_row: Indices) -> Floats:
    places = np.array([(tile.x, tile.y, tile.scale) if tile else (0, 0, 1) for tile in tiles])[tile_of_row]
    return (corners + np.tile(places[:, :2], 4)) / places[:, 2:]


def without_duplicates(
    corners: Floats, images: Indices, classes: Indices, scores: Floats, iou: float
) -> Indices:
    """The rows to keep. Equal scores are ranked by their coordinates, and not by their lines."""
    centres = corners[:, 1::2].sum(axis=1), corners[:, 0::2].sum(axis=1)
    order = np.lexsort((*corners.T[::-1], *centres, images))
    kept = []
    for rows in np.split(order, np.flatnonzero(np.diff(images[order])) + 1):
        shapes, kinds, confidence = (torch.from_numpy(column[rows]) for column in (corners, classes, scores))
        kept.append(rows[rotloss.nms(shapes, confidence, iou, kinds).numpy()])
    return np.concatenate(kept)
