"""Image files."""

import hashlib
import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE

from rotbench.annotations.folders import walk
from rotbench.annotations.images import SUFFIXES
from rotbench.annotations.records import RULES
from rotbench.detector.data.samples import Pixels
from rotbench.detector.storage import file_digest
from rotbench.errors import InputError, describe_exception
from rotbench.output.progress import Progress

MAX_PIXELS = 10**9
Image.MAX_IMAGE_PIXELS = None  # Pillow's own limit lies below the largest images of DOTA 2

T = TypeVar("T")
R = TypeVar("R")


class ImageFile(NamedTuple):
    path: Path
    width: int
    height: int
    digest: str  # of the file
    pixel_digest: str


def _has_deep_colour(image: Image.Image) -> bool:
    """Return whether Pillow would keep only the high byte of each channel. The mode does not show it."""
    if tags := getattr(image, "tag_v2", None):
        return bool(np.max(tags.get(BITSPERSAMPLE, 1)) > 8)
    return bool(re.search(";16[BLN]", str(getattr(image, "tile", ""))))  # the layout that the decoder expects


def read_image(path: Path, check_depth: bool = True) -> Image.Image:
    """Decode an image to mode L or RGB. One that `check_images` has accepted needs no `check_depth`."""
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise InputError(f"{path} has more than the limit of {MAX_PIXELS:,} pixels")
            if image.mode.startswith(("I", "F")) or (check_depth and _has_deep_colour(image)):
                raise InputError(
                    f"{path} has more than 8 bits per channel; scale it to 0-255 and save it with 8 bits"
                )
            ImageOps.exif_transpose(image, in_place=True)
            return image.convert("L" if image.mode == "L" else "RGB")
    except InputError:
        raise
    except Exception as error:  # each of Pillow's decoders has its own errors
        raise InputError(f"cannot read the image {path}: {describe_exception(error)}") from error


def read_pixels(path: Path, check_depth: bool = True) -> Pixels:
    """Decode an image to a (height, width, 3) array."""
    return np.asarray(read_image(path, check_depth).convert("RGB"))


def result_names(paths: Sequence[Path]) -> list[str]:
    """Return the name of each image in label and result files.

    It is the file's stem, if the stems are unique.
    """
    names = [path.stem for path in paths]
    if len(set(names)) < len(names):
        top = os.path.commonpath([path.parent.absolute() for path in paths])
        names = ["_".join(path.absolute().relative_to(top).with_suffix("").parts) for path in paths]
    seen: dict[str, Path] = {}
    for name, path in zip(names, paths, strict=True):
        if (other := seen.setdefault(name, path)) != path:
            raise InputError(f"two images are named {name!r}: {other} and {path}")
        if name != " ".join(name.split()) or '"' in name or name.startswith("#") or not name.isprintable():
            raise InputError(f"rename {str(path)!r}: a line of a Task1 file could not hold its name")
    return names


def find_images(folder: Path) -> list[Path]:
    if not (found := [path for path in walk(folder) if path.suffix.lower() in SUFFIXES]):
        raise InputError(f"no images in {folder}; expected {', '.join(SUFFIXES)}")
    result_names(found)  # a name that cannot be written must fail now, and not after training
    return found


def in_threads(
    job: Callable[[T], R], items: Sequence[T], threads: int, label: str, progress: Progress
) -> list[R]:
    """Run a job on each item in threads. Pillow releases the GIL while it decodes and encodes."""
    pool, results = ThreadPoolExecutor(max(threads, 1)), []
    try:
        for result in pool.map(job, items):
            results.append(result)
            progress(label, len(results), len(items))
    finally:
        pool.shutdown(cancel_futures=True)
    return results


def check_images(
    paths: Sequence[Path], threads: int, progress: Progress, rules: int = RULES
) -> list[ImageFile]:
    """Decode each image in full, because a header does not show that a file was cut short."""

    def check(path: Path) -> ImageFile:
        content = file_digest(path)
        pixels = read_pixels(path, check_depth=rules > 1)
        return ImageFile(
            path, pixels.shape[1], pixels.shape[0], content, hashlib.sha256(pixels.data).hexdigest()
        )

    return in_threads(check, paths, threads, "checking the images", progress)
