"""Read any window of a training image quickly, without keeping a decoded copy of the data set on disk.

A small image is decoded from its own file. A large one would take too long to decode for each sample, so it
is cut once into blocks that do not overlap. Blocks keep the compression of their image, and therefore take
about as much space as it does. The most recently used images and blocks stay in memory.
"""

import io
from collections import OrderedDict
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile, get_sampling

from rotbench.detector.data.images import ImageFile, in_threads, read_image
from rotbench.errors import InputError
from rotbench.output.files import write_atomically
from rotbench.output.progress import Progress

Window = tuple[int, int, int, int]  # left, top, right and bottom, in pixels

MAX_UNCUT_PIXELS = 1280 * 1280
BLOCK = 512  # a multiple of JPEG's 16-pixel grid, so compressing a block again changes it very little
MEMORY_BYTES = 2**30  # for each process


def _encoding(path: Path) -> dict[str, Any]:
    """Return the options with which Pillow saves the blocks of this image."""
    with Image.open(path) as image:
        if isinstance(image, JpegImageFile) and image.mode in ("L", "RGB"):
            return {"format": "jpeg", "qtables": image.quantization, "subsampling": get_sampling(image)}
    return {"format": "png"}


def _compact(picture: Image.Image) -> Image.Image:
    """Keep one channel of a grey picture. It takes a quarter of the memory and is resampled faster."""
    if picture.mode == "L":
        return picture
    red, green, blue = picture.split()
    return red if red.tobytes() == green.tobytes() == blue.tobytes() else picture


def _bytes_of(picture: Image.Image) -> int:
    return picture.width * picture.height * (1 if picture.mode == "L" else 4)


def _is_cut(image: ImageFile) -> bool:
    return image.width * image.height > MAX_UNCUT_PIXELS


def _blocks_in(window: Window) -> list[tuple[int, int]]:
    """Return the upper-left corner of each block that a window touches."""
    left, top, right, bottom = window
    return list(product(range(left - left % BLOCK, right, BLOCK), range(top - top % BLOCK, bottom, BLOCK)))


class ImageStore:
    """The pixels of the training images.

    Args:
        images: The images. The methods refer to them by their index.
        folder: Where the blocks of large images are kept.
    """

    def __init__(self, images: Sequence[ImageFile], folder: Path) -> None:
        self.images, self.folder = images, folder
        self._memory: OrderedDict[Path, Image.Image] = OrderedDict()
        self._used_bytes = 0

    def _block_file(self, index: int, x: int, y: int) -> Path:
        return self.folder / f"{index}_{x}_{y}.block"

    def write_blocks(self, threads: int, progress: Progress) -> None:
        """Cut the large images. Blocks that already exist are kept."""

        def write(index: int) -> None:
            image = self.images[index]
            corners = _blocks_in((0, 0, image.width, image.height))
            if missing := [corner for corner in corners if not self._block_file(index, *corner).exists()]:
                picture, encoding = read_image(image.path, check_depth=False), _encoding(image.path)
                for x, y in missing:
                    block = picture.crop((x, y, min(x + BLOCK, image.width), min(y + BLOCK, image.height)))
                    block.save(content := io.BytesIO(), **encoding)
                    write_atomically(self._block_file(index, x, y), content.getvalue())

        large = [index for index, image in enumerate(self.images) if _is_cut(image)]
        in_threads(write, large, threads, "cutting large images", progress)

    def _decoded(self, path: Path) -> Image.Image:
        if path not in self._memory:
            self._memory[path] = _compact(read_image(path, check_depth=False))
            self._used_bytes += _bytes_of(self._memory[path])
            while self._used_bytes > MEMORY_BYTES and len(self._memory) > 1:
                self._used_bytes -= _bytes_of(self._memory.popitem(last=False)[1])
        self._memory.move_to_end(path)
        return self._memory[path]

    def _block(self, index: int, x: int, y: int) -> Image.Image:
        path = self._block_file(index, x, y)
        try:
            return self._decoded(path)
        except InputError as error:
            raise InputError(f"cannot read {path}; delete it, and run the command again") from error

    def read(self, index: int, window: Window) -> Image.Image:
        """Return a window of an image, in mode L or RGB. Whatever lies beyond the image is black."""
        image = self.images[index]
        if not _is_cut(image):
            return self._decoded(image.path).crop(window)
        left, top, right, bottom = window
        inside = np.clip(window, 0, [image.width, image.height] * 2).tolist()
        picture = Image.new("RGB", (right - left, bottom - top))
        for x, y in _blocks_in(inside):
            picture.paste(self._block(index, x, y), (x - left, y - top))
        return picture
