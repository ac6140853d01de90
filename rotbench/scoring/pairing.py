"""Matching the images of results to those of labels, and bringing both into one unit."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from rotbench.annotations.images import ImagesBeside, NameIndex
from rotbench.annotations.reader import images_in_fractions, in_pixels
from rotbench.annotations.records import Annotations, Image, Indices, Size
from rotbench.errors import InputError
from rotbench.output.wording import some_of
from rotbench.scoring import tiles
from rotbench.scoring.sides import Truth


class Match(NamedTuple):
    """For each image of the results."""

    image: Indices  # the labelled image that it is, or is a tile of; -1 if it has no detection and no label
    tile: list[tiles.Tile | None]
    by_id: bool


def match_images(results: Annotations, truth: Truth, by_class: bool) -> Match:
    index = NameIndex(image.name for image in truth.images)
    ids = {image.id: number for number, image in enumerate(truth.images) if image.id is not None}
    by_id = bool(ids) and "mmrotate-json" in results.formats and results.images[0].id is not None

    def locate(image: Image) -> tuple[int, tiles.Tile | None]:
        tile = None
        found = ([ids[image.id]] if image.id in ids else []) if by_id else index.find(image.name)
        if not found and (tile := tiles.parse_tile(image.name)):
            found = index.find(tile.image)
        if len(found) != 1:
            which = some_of([truth.images[i].name for i in found])
            problem = f"may be any of {which}" if found else "has no label file"
            raise InputError(
                f"{image.where}: image {image.name[:100]!r} {problem} in {truth.annotations.path}"
            )
        return found[0], tile

    known: dict[str, tuple[int, tiles.Tile | None]] = {}
    sources: dict[tuple[int, tiles.Tile | None], Path] = {}
    for number in np.flatnonzero(np.bincount(results.image_index)).tolist():
        image = results.images[number]
        if image.name not in known:
            known[image.name] = locate(image)
        if not by_class and (other := sources.setdefault(known[image.name], image.source)) != image.source:
            raise InputError(
                f"image {image.name!r} has two result files: {other} and {image.source}; name one"
            )
    places = [known.get(image.name, (-1, None)) for image in results.images]
    return Match(np.array([number for number, _ in places], np.intp), [tile for _, tile in places], by_id)


def in_one_unit(
    results: Annotations, truth: Truth, match: Match, given: Size | None
) -> tuple[Annotations, Annotations, bool]:
    """Also returns whether `given` was used."""
    labels, beside, used = truth.annotations, ImagesBeside(), False
    # Stretching an image changes no IoU.
    if results.in_fractions.all() and labels.in_fractions.all() and not any(match.tile):
        return results, labels, False

    def size(named: Image, whole: Image | None, other_side: str) -> Size:
        nonlocal used
        if own := (whole and beside.size(whole)) or beside.size(named):
            return own
        if given is None:
            raise InputError(
                f"{named.source} gives corners as fractions of the image, but the {other_side} are in pixels,"
                f" and the image {named.name!r} was not found; add --image-size 640 or --image-size WxH"
            )
        used = True
        return given

    unsized = (match.tile[i] for i in images_in_fractions(results) if not beside.size(results.images[i]))
    if any(match.tile) and len({tile.side for tile in unsized if tile}) > 1:
        raise InputError(
            f"{results.path} gives corners as fractions of tiles of several sizes, so one --image-size cannot"
            " scale them; put the tiles' images beside the results, or score predictions.json"
        )
    sizes = {
        i: size(results.images[i], None if match.tile[i] else truth.images[match.image[i]], "labels")
        for i in images_in_fractions(results)
    }
    results = in_pixels(results, sizes)
    labels = in_pixels(
        labels, {i: size(labels.images[i], None, "results") for i in images_in_fractions(labels)}
    )
    if len(results.shapes) and len(labels.shapes):
        small, large = sorted((results, labels), key=lambda side: side.corners[:, 0].max())
        if small.corners.max() <= 2 and np.median(large.corners) > 10:
            raise InputError(
                f"the boxes of {small.path} look like fractions of the image, but those of {large.path}"
                " are in pixels; write them in pixels, since boxes of five numbers are never scaled"
            )
    return results, labels, used
