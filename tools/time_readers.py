"""Times the readers and `rotbench score` on a million generated boxes, for docs/how-to/boxes.md.

    python tools/time_readers.py FOLDER [CASE ...]

The files are written into FOLDER if they are not there. Each time is that of a new process, imports included.
"""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from rotref.corners import box_corners

IMAGES, EACH, CLASSES, LABELS_EACH = 10_000, 100, 15, 30
RNG = np.random.default_rng(0)
IMAGE = np.arange(IMAGES * EACH) // EACH
# Each image has 30 objects, and each of its boxes lies near one of them.
OBJECT = IMAGE * LABELS_EACH + np.arange(len(IMAGE)) % EACH % LABELS_EACH
OBJECTS = RNG.uniform([50, 50, 20, 10, -1.5], [970, 970, 90, 30, 1.5], (IMAGES * LABELS_EACH, 5))
BOXES = OBJECTS[OBJECT] + RNG.normal(0, [2, 2, 2, 1, 0.05], (len(IMAGE), 5))


def rows() -> Iterable[tuple[int, int, float, list[float], list[float]]]:
    """Yield the image, class, score, box and corners of each generated detection."""
    scores = np.random.default_rng(1).random(len(IMAGE)).round(5)
    columns = IMAGE, OBJECT % CLASSES, scores, BOXES.round(3), box_corners(BOXES).round(2)
    return zip(*(column.tolist() for column in columns), strict=True)


def spaced(numbers: Iterable[object]) -> str:
    return " ".join(map(str, numbers))


def write_lines(folder: Path, lines: Iterable[tuple[str, str]]) -> None:
    files: dict[str, list[str]] = {}
    for name, line in lines:
        files.setdefault(name, []).append(line + "\n")
    folder.mkdir()
    for name, own in files.items():
        (folder / f"{name}.txt").write_text("".join(own))


def labels(path: Path) -> None:
    quads = enumerate(box_corners(OBJECTS).round(1).tolist())
    write_lines(path, ((f"P{i // LABELS_EACH}", f"{spaced(quad)} kind{i % CLASSES} 0") for i, quad in quads))


def dota(path: Path) -> None:
    write_lines(path, ((f"P{image}", f"{spaced(quad)} kind{kind} 0") for image, kind, _, _, quad in rows()))


def task1(path: Path) -> None:
    lines = (
        (f"Task1_kind{kind}", f"P{image} {score} {spaced(quad)}") for image, kind, score, _, quad in rows()
    )
    write_lines(path, lines)


def coco(path: Path) -> None:
    annotations = [
        {
            "id": i,
            "image_id": image,
            "category_id": kind,
            "iscrowd": 0,
            "segmentation": [quad],
            "bbox": box[:4],
        }
        for i, (image, kind, _, box, quad) in enumerate(rows())
    ]
    images = [{"id": i, "file_name": f"P{i}.png", "width": 1024, "height": 1024} for i in range(IMAGES)]
    categories = [{"id": i, "name": f"kind{i}"} for i in range(CLASSES)]
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))


def predictions(path: Path) -> None:
    found = [
        {"image_id": f"P{image}", "file_name": f"P{image}.png", "category_id": kind + 1, "score": score}
        | {"rbox": box, "poly": quad}
        for image, kind, score, box, quad in rows()
    ]
    path.write_text(json.dumps(found))


CASES: dict[str, Callable[[Path], None]] = {
    "dota": dota,
    "task1": task1,
    "coco.json": coco,
    "predictions.json": predictions,
    "score": labels,
}
READ = "import sys; from rotbench.annotations import read_boxes; read_boxes(sys.argv[1]).boxes"


def main(folder: Path, cases: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, write in CASES.items():
        if not (folder / name).exists():
            write(folder / name)
    for name in cases or CASES:
        arguments = ["-m", "rotbench", "score", folder / "task1"] if name == "score" else ["-c", READ]
        start = time.perf_counter()
        subprocess.run([sys.executable, *arguments, folder / name], check=True, stdout=subprocess.DEVNULL)
        print(f"{name:20}{time.perf_counter() - start:5.1f} s", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
