"""--boxes, --format and --image-size, for every command that can draw its targets from annotations."""

import math
import re
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from rotbench.cli.output import protect
from rotbench.errors import InputError

if TYPE_CHECKING:
    from rotbench.annotations import Annotations
    from rotbench.output.tables import Document

Result = TypeVar("Result")


def parse_image_size(text: str | None) -> tuple[float, float] | None:
    if text is None:
        return None
    try:
        sides = [float(side) for side in re.split("[xX×*]", text)]
    except ValueError:
        sides = []
    if len(sides) not in (1, 2) or not all(0 < side < math.inf for side in sides):
        raise click.BadParameter(f"{text!r} is not a size in pixels, such as 640 or 1920x1080")
    return sides[0], sides[-1]


image_size_option = click.option(
    "--image-size",
    metavar="N|WxH",
    callback=lambda ctx, param, text: parse_image_size(text),
    help="Image size in pixels, for labels whose coordinates are fractions of the image, as in YOLO-OBB. "
    "It applies to images that cannot be found.  [default: read from each image]",
)


def protect_data_set(path: Path, name: str) -> None:
    """Protect the label folders that a data set's YAML refers to, which may lie outside the given path."""
    from rotbench.annotations.ultralytics import find_data_set

    if path.is_file() and (data_set := find_data_set(path)):
        for folder in {label.parent for split in data_set.splits.values() for label in split.labels}:
            protect(folder, name)


def boxes_options(run: Callable[..., Result]) -> Callable[..., Result]:
    """Add --boxes, and pass its labels as `annotations`. Put this below `@reports`, which must run first."""

    @click.option(
        "--boxes",
        "boxes_path",
        type=click.Path(exists=True, path_type=Path),
        help="Take the target boxes from this annotation file, folder, zip archive or data set YAML.  "
        "[default: random boxes]",
    )
    @click.option(
        "--format",
        "boxes_format",
        metavar="NAME",
        help="Format of --boxes, such as dota, yolo-obb or coco. For a table of five numbers, give radians "
        "or degrees.  [default: recognised from the content]",
    )
    @image_size_option
    @wraps(run)
    def command(
        boxes_path: Path | None,
        boxes_format: str | None,
        image_size: tuple[float, float] | None,
        **options: Any,
    ) -> Result:
        if boxes_path is None:
            if boxes_format is not None or image_size:
                raise InputError(f"{'--image-size' if image_size else '--format'} needs --boxes")
            return run(annotations=None, **options)
        from rotbench.annotations import read_boxes

        protect_data_set(boxes_path, "'--boxes'")
        return run(annotations=read_boxes(boxes_path, boxes_format, image_size), **options)

    return command


def boxes_given() -> dict[str, str | None]:
    """Return the running command's box options, spelled as they would be typed."""
    params = click.get_current_context().params
    path, size = params["boxes_path"], params["image_size"]
    return {
        "boxes": path and str(path),
        "format": params["boxes_format"],
        "image-size": size and "{:g}x{:g}".format(*size),
    }


def with_profile(document: "Document", annotations: "Annotations | None", at: int = 1) -> "Document":
    """Insert a profile of the user's boxes into the document, by default below its first line."""
    if annotations is not None:
        from rotbench.annotations import as_dict, profile, table

        found = profile(annotations)
        document.blocks.insert(at, table(found))
        document.data |= as_dict(found)
    return document
