"""Image files."""

import io
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image, ImageOps

from rotbench.annotations.folders import find_files
from rotbench.detector.samples import Pixels
from rotbench.detector.storage import file_digest
from rotbench.errors import InputError, describe_exception
from rotbench.output.files import write_atomically
from rotbench.output.progress import Progress

SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp")
MAX_PIXELS = 10**9
Image.MAX_IMAGE_PIXELS = None  # Pillow's own limit lies below the largest images of DOTA 2

T = TypeVar("T")
R = TypeVar("R")


class ImageFile(NamedTuple):
    path: Path
    width: int
    height: int
    digest: str


def read_pixels(path: Path) -> Pixels:
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise InputError(f"{path} has more than the limit of {MAX_PIXELS:,} pixels")
            if image.mode.startswith(("I", "F")):  # converting would clip it to white
                raise InputError(f"{path} has more than 8 bits a channel; convert it first")
            ImageOps.exif_transpose(image, in_place=True)
            return np.asarray(image.convert("RGB"))
    except InputError:
        raise
    except Exception as error:  # each of Pillow's decoders has its own errors
        raise InputError(f"cannot read the image {path}: {describe_exception(error)}") from error


def write_png(path: Path, pixels: Pixels) -> None:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "png", compress_level=1)
    write_atomically(path, buffer.getvalue())


def find_images(folder: Path) -> dict[str, Path]:
    """By the name that label files and result lines know them by."""
    found: dict[str, Path] = {}
    # With no suffix wanted, the limit on the size of label files does not apply.
    for path in find_files(folder, ())[1]:
        if path.suffix.lower() not in SUFFIXES:
            continue
        name = path.stem
        if (other := found.setdefault(name, path)) != path:
            raise InputError(f"two images are named {name!r}: {other} and {path}")
        if name != " ".join(name.split()) or '"' in name or name.startswith("#") or not name.isprintable():
            raise InputError(f"rename {str(path)!r}: a line of a Task1 file could not hold its name")
    if not found:
        raise InputError(f"no images in {folder}; expected {', '.join(SUFFIXES)}")
    return found


def in_threads(
    job: Callable[[T], R], items: Sequence[T], threads: int, label: str, progress: Progress
) -> list[R]:
    """Pillow releases the interpreter's lock while it decodes and encodes."""
    pool, results = ThreadPoolExecutor(max(threads, 1)), []
    try:
        for result in pool.map(job, items):
            results.append(result)
            progress(label, len(results), len(items))
    finally:
        pool.shutdown(cancel_futures=True)
    return results


def check_images(paths: Sequence[Path], threads: int, progress: Progress) -> list[ImageFile]:
    """Decodes each in full: a header does not show that a file was cut short."""

    def check(path: Path) -> ImageFile:
        content = file_digest(path)
        height, width, _ = read_pixels(path).shape
        return ImageFile(path, width, height, content)

    return in_threads(check, paths, threads, "checking the images", progress)
