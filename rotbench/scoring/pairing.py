"""Match the images of results to those of labels, and convert both sides to the same unit."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rotbench.annotations.images import ImagesBeside, NameIndex
from rotbench.annotations.reader import images_in_fractions, in_pixels
from rotbench.annotations.records import Annotations, Image, Indices, Size
from rotbench.errors import InputError
from rotbench.output.wording import some_of
from rotbench.scoring import tiles


class LabelSet(NamedTuple):
    """The labels, with each image listed once, and a note for the report."""

    annotations: Annotations
    images: list[Image]  # each once
    image_of_box: Indices
    note: str = ""


class ImageMatch(NamedTuple):
    """The labelled image and tile that each image of the results belongs to."""

    image: Indices  # the labelled image that it is, or is a tile of; -1 if it has no detection and no label
    tile: list[tiles.TilePosition | None]
    by_id: bool


class ImageFinder:
    """Finds the labelled image that an image of the results is, or is a tile of."""

    def __init__(self, images: list[Image], results: Annotations) -> None:
        self._names = NameIndex(image.name for image in images)
        self._ids: dict[object, list[int]] = defaultdict(list)
        for number, image in enumerate(images):
            if image.id is not None:
                self._ids[image.id].append(number)
        self.by_id = (
            bool(self._ids) and "mmrotate-json" in results.formats and results.images[0].id is not None
        )

    def find(self, image: Image) -> tuple[list[int], tiles.TilePosition | None]:
        """Return the numbers of the labelled images that fit, and the tile if `image` is one."""
        matches = self._ids.get(image.id, []) if self.by_id else self._names.find(image.name)
        if not matches and (tile := tiles.parse_tile(image.name)):
            return self._names.find(tile.image), tile
        return matches, None


def match_images(results: Annotations, label_set: LabelSet, by_class: bool) -> ImageMatch:
    finder = ImageFinder(label_set.images, results)

    def locate(image: Image) -> tuple[int, tiles.TilePosition | None]:
        matches, tile = finder.find(image)
        if len(matches) != 1:
            which = some_of([label_set.images[i].name for i in matches])
            problem = f"may be any of {which}" if matches else "has no label file"
            raise InputError(
                f"{image.where}: image {image.name[:100]!r} {problem} in {label_set.annotations.path}"
            )
        return matches[0], tile

    known: dict[str, tuple[int, tiles.TilePosition | None]] = {}
    sources: dict[tuple[int, tiles.TilePosition | None], Path] = {}
    for number in np.flatnonzero(np.bincount(results.image_index)).tolist():
        image = results.images[number]
        if image.name not in known:
            known[image.name] = locate(image)
        if not by_class and (other := sources.setdefault(known[image.name], image.source)) != image.source:
            raise InputError(
                f"image {image.name!r} has two result files: {other} and {image.source}; name one"
            )
    places = [known.get(image.name, (-1, None)) for image in results.images]
    numbers = np.array([number for number, _ in places], np.intp)
    return ImageMatch(numbers, [tile for _, tile in places], finder.by_id)


def in_one_unit(
    results: Annotations, label_set: LabelSet, match: ImageMatch, given: Size | None, needs_pixels: bool
) -> tuple[Annotations, Annotations, bool]:
    """Scale the sides that are in fractions of the image. Also return whether the size `given` was used."""
    labels, beside, used = label_set.annotations, ImagesBeside(), False
    both_in_fractions = results.in_fractions.all() and labels.in_fractions.all()
    if both_in_fractions and not needs_pixels:  # stretching an image changes no IoU
        return results, labels, False

    def size(named: Image, whole: Image | None, other_side: str) -> Size:
        nonlocal used
        if own := (whole and beside.size(whole)) or beside.size(named):
            return own
        if given is None:
            reason = (
                "tiles and rectangles need pixels" if both_in_fractions else f"the {other_side} are in pixels"
            )
            raise InputError(
                f"{named.source} gives corners as fractions of the image, but {reason},"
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
        i: size(results.images[i], None if match.tile[i] else label_set.images[match.image[i]], "labels")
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
        if large.corners.max() <= 2 and np.isnan(np.append(results.shapes[:, 7], labels.shapes[:, 7])).any():
            if not given or given[0] != given[1]:
                raise InputError(
                    f"the boxes of {results.path} and {labels.path} look like fractions of the image, which"
                    " distorts boxes of five numbers; write them in pixels, or give --image-size N if the"
                    " images are square"
                )
            used = True
    return results, labels, used
