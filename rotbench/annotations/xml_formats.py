"""The XML formats, which are recognised by their tags."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, ParseError, TreeBuilder, XMLParser
from xml.parsers import expat

from rotbench.annotations.records import UNNAMED, Collector, Part, ReadSettings, is_set
from rotbench.annotations.shapes import FULL_TURN
from rotbench.errors import InputError

MAX_DEPTH = 100
UPRIGHT = "plain bndbox object"
_CHUNK = 2**16
_CORNERS = [f"{axis}{i}" for i in "1234" for axis in "xy"]
_BOUNDS = ("xmin", "ymin", "xmax", "ymax")
_NUMBERED = re.compile(r"[xy]\d+")


class XmlFile:
    def __init__(self, path: Path, data: bytes, settings: ReadSettings) -> None:
        self.path, self._data, self.settings = path, data, settings
        if b"<!ENTITY" in data.replace(b"\0", b""):  # in UTF-16 too
            raise InputError(f"{path} defines XML entities, which can expand without limit and are not read")
        try:
            self.root = self._parse()
        except ParseError as error:
            raise InputError(
                f"{path}:{error.position[0]}: broken XML: {expat.ErrorString(error.code)}"
            ) from error
        except InputError:
            raise
        except (LookupError, ValueError) as error:
            raise InputError(f"{path}:1: {error}; save the file as UTF-8") from error
        if self.root.tag.startswith("{"):
            for element in self.root.iter():
                element.tag = element.tag.rpartition("}")[2]

    def _parse(self) -> Element:
        builder = TreeBuilder()
        top, parser = builder.start("top", {}), XMLParser(target=builder)
        for start in range(0, len(self._data), _CHUNK):
            parser.feed(self._data[start : start + _CHUNK])
            self._check_depth(top, lambda element: element[-1:])  # check the open elements, to stop early
        parser.close()
        self._check_depth(top, iter)
        return top[0]

    def _check_depth(self, top: Element, children: Callable) -> None:
        level = [top]
        for _ in range(MAX_DEPTH + 1):
            if not (level := [child for element in level if len(element) for child in children(element)]):
                return
        raise InputError(f"{self.path} is nested deeper than the limit of {MAX_DEPTH} levels")

    def error(self, element: Element, problem: str) -> InputError:
        """Return an error that names the element's line. ElementTree keeps none, so parse the file again."""
        lines: list[int] = []
        parser = expat.ParserCreate()
        parser.StartElementHandler = lambda name, attributes: lines.append(parser.CurrentLineNumber)
        parser.Parse(self._data, True)
        return InputError(
            f"{self.path}:{lines[list(self.root.iter()).index(element)]}: <{element.tag}> {problem}"
        )

    def floats(self, element: Element, texts: Sequence[str]) -> list[float]:
        try:
            return list(map(float, texts))
        except ValueError as error:
            raise self.error(element, f"holds {str(error).partition(': ')[2][:40]}, not a number") from None

    def children(self, holder: Element, tags: Sequence[str]) -> list[float]:
        numbers, by_tag = [], {child.tag: child for child in reversed(holder)}
        for tag in tags:
            if (child := by_tag.get(tag)) is None:
                raise self.error(holder, f"has no <{tag}>")
            numbers += self.floats(child, [child.text or ""])
        return numbers

    def attributes(self, element: Element, names: Sequence[str]) -> list[float]:
        for name in names:
            if name not in element.attrib:
                raise self.error(element, f"has no {name}")
        return self.floats(element, [element.attrib[name] for name in names])

    def points(self, element: Element, texts: Sequence[str]) -> list[float]:
        """Parse texts of the form x,y into one flat list of numbers."""
        if len(texts) < 3 or any(text.count(",") != 1 for text in texts):
            raise self.error(element, "does not hold three or more points as x,y")
        return self.floats(element, ",".join(texts).split(","))


def _box(file: XmlFile, holder: Element, tags: Sequence[str]) -> list[float]:
    box = file.children(holder, tags)
    if abs(box[4]) > FULL_TURN:
        raise file.error(holder, f"has the angle {box[4]:g}, but this format's angles are radians")
    return box


def fits_hrsc(file: XmlFile) -> bool:
    return file.root.tag == "HRSC_Image"


def read_hrsc(file: XmlFile) -> Part:
    """Read HRSC2016 labels. The benchmark has a single class, ship."""
    collector, root = Collector(file.path, file.settings), file.root
    collector.image(file.path.stem, root.findtext("Img_SizeWidth"), root.findtext("Img_SizeHeight"))
    for item in root.iter("HRSC_Object"):
        box = _box(file, item, ("mbox_cx", "mbox_cy", "mbox_w", "mbox_h", "mbox_ang"))
        collector.add(0, "ship", box, item.findtext("difficult"))
    return collector.part()


class Voc(NamedTuple):
    """One of the formats that put a rotated box into Pascal VOC's <object>."""

    holder: str  # the tag in <object> that holds the box
    tags: Sequence[str]  # the tags of five box numbers or of eight coordinates, or the tag of a point
    polarized: bool | None = None  # whether the root has <polarization>, if only that identifies the format

    def fits(self, file: XmlFile) -> bool:
        root = file.root
        if root.tag != "annotation" or self.polarized == (root.find("polarization") is None):
            return False
        holder = next(root.iter(self.holder), None)
        return holder is not None and any(child.tag in self.tags for child in holder)

    def _numbers(self, file: XmlFile, holder: Element) -> list[float]:
        if len(self.tags) == 1:
            return file.points(holder, [point.text or "" for point in holder.iter(self.tags[0])])
        if self.tags is _CORNERS:  # Roboflow and X-AnyLabeling use these tags for any number of points
            count = max(3, len({child.tag[1:] for child in holder if _NUMBERED.fullmatch(child.tag)}))
            return file.children(holder, [f"{axis}{i + 1}" for i in range(count) for axis in "xy"])
        return _box(file, holder, self.tags) if len(self.tags) == 5 else file.children(holder, self.tags)

    def read(self, file: XmlFile) -> Part:
        collector, root = Collector(file.path, file.settings), file.root
        collector.image(file.path.stem, root.findtext("size/width"), root.findtext("size/height"))
        for item in root.iter("object"):
            name = item.findtext("name") or item.findtext("possibleresult/name") or UNNAMED
            if (holder := item.find(self.holder)) is not None:
                if item.findtext("coordinate", "pixel").strip() != "pixel":
                    raise file.error(item, "is not in pixels")
                probability = item.findtext("possibleresult/probability")  # in FAIR1M's results
                score = file.floats(item, [probability])[0] if probability else None
                collector.add(0, name.strip(), self._numbers(file, holder), item.findtext("difficult"), score)
            elif (upright := item.find("bndbox")) is not None:
                collector.add_upright(UPRIGHT, 0, name.strip(), partial(file.children, upright, _BOUNDS))
            elif item.find("point") is not None:
                collector.skipped["point"] += 1
            else:
                raise file.error(item, f"has neither <{self.holder}> nor <bndbox>")
        return collector.part()


_DIOR_CORNERS = [
    f"{axis}_{at}" for at in ("left_top", "right_top", "right_bottom", "left_bottom") for axis in "xy"
]
ROLABELIMG = Voc("robndbox", ("cx", "cy", "w", "h", "angle"), polarized=False)
RSDD = Voc("robndbox", ("cx", "cy", "h", "w", "angle"), polarized=True)  # the angle is the direction of <h>
DIOR = Voc("robndbox", _DIOR_CORNERS)
SSDD = Voc("rotated_bndbox", _CORNERS)
DRONEVEHICLE = Voc("polygon", _CORNERS)
FAIR1M = Voc("points", ("point",))


def fits_rolabelimg(file: XmlFile) -> bool:
    """Accept roLabelImg's files, and Pascal VOC files with no rotated box, whose format is unknown."""
    holders = ("robndbox", "rotated_bndbox", "polygon", "points")
    is_plain = file.root.tag == "annotation" and not any(
        element.tag in holders for element in file.root.iter()
    )
    return is_plain or ROLABELIMG.fits(file)


def fits_cvat(file: XmlFile) -> bool:
    return file.root.tag == "annotations" and any(
        child.tag in ("image", "track", "meta") for child in file.root
    )


def _cvat_objects(file: XmlFile, image: Element) -> list[list[Element]]:
    """Group an image's shapes into objects. Polygons with the same label and group_id are one object."""
    objects: dict[object, list[Element]] = defaultdict(list)
    for shape in image:
        is_part = shape.tag == "polygon" and is_set(shape.get("group_id")) and file.settings.rules > 1
        objects[(shape.get("label"), shape.get("group_id")) if is_part else shape].append(shape)
    return list(objects.values())


def _mask_bounds(file: XmlFile, mask: Element) -> list[float]:
    left, top, width, height = file.attributes(mask, ("left", "top", "width", "height"))
    return [left, top, left + width, top + height]


def _add_cvat_object(
    file: XmlFile, collector: Collector, image: int, parts: list[Element], name: str
) -> None:
    """Add one object. CVAT gives a box or an ellipse upright, with a clockwise rotation about its centre."""
    shape = parts[0]
    angle = math.radians(*file.floats(shape, [shape.get("rotation", "0")]))
    if shape.tag == "box":
        left, top, right, bottom = file.attributes(shape, ("xtl", "ytl", "xbr", "ybr"))
        numbers = [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top, angle]
    elif shape.tag == "ellipse":
        x, y, rx, ry = file.attributes(shape, ("cx", "cy", "rx", "ry"))
        numbers = [x, y, 2 * rx, 2 * ry, angle]
    elif shape.tag == "polygon":
        numbers = [
            number for part in parts for number in file.points(part, part.get("points", "").split(";"))
        ]
    elif shape.tag == "mask":
        collector.add_upright("mask shape", image, name, partial(_mask_bounds, file, shape))
        return
    else:
        collector.skipped[f"{shape.tag} shape"] += 1
        return
    collector.add(image, name, numbers, any(is_set(a.text) for a in shape if a.get("name") == "difficult"))


def read_cvat(file: XmlFile) -> Part:
    collector = Collector(file.path, file.settings)
    for item in file.root.findall("image"):
        image = collector.image(item.get("name", ""), item.get("width"), item.get("height"))
        for parts in _cvat_objects(file, item):
            _add_cvat_object(file, collector, image, parts, parts[0].get("label", UNNAMED))
    frames: dict[str, int] = {}
    size = [file.root.findtext(f"meta//original_size/{side}") for side in ("width", "height")]
    for track in file.root.findall("track"):
        for shape in track:
            if "frame" in shape.attrib and not is_set(shape.get("outside")):
                if (frame := f"frame_{shape.attrib['frame']:0>6}") not in frames:
                    frames[frame] = collector.image(frame, size[0], size[1])
                _add_cvat_object(file, collector, frames[frame], [shape], track.get("label", UNNAMED))
    return collector.part()
