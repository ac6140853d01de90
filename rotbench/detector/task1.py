"""Writing the files that `rotbench score` reads."""

from collections.abc import Sequence
from pathlib import Path

from rotbench.detector.inference import Found
from rotbench.detector.samples import Source
from rotbench.files import write_atomically

_CORNERS = " ".join(["{:.2f}"] * 8)


def write_labels(folder: Path, source: Source) -> None:
    for index, name in enumerate(source.held_out):
        path = folder / f"{name}.txt"
        if not path.exists():
            lines = [
                f"{' '.join(map(repr, quad.ravel().tolist()))} {source.classes[number]} {difficult:d}\n"
                for quad, number, difficult in zip(*source.held_out_objects(index), strict=True)
            ]
            write_atomically(path, "".join(lines))


def write_results(folder: Path, classes: Sequence[str], images: Sequence[str], found: list[Found]) -> None:
    for number, name in enumerate(classes):
        lines = [
            f"{image} {score:.8f} {_CORNERS.format(*quad)}\n"
            for image, (quads, kinds, scores) in zip(images, found, strict=True)
            for quad, score in zip(quads[kinds == number].tolist(), scores[kinds == number], strict=True)
        ]
        write_atomically(folder / f"Task1_{name}.txt", "".join(lines))
