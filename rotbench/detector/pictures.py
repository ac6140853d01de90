"""The loss curves, and detections on a few held-out images."""

import io
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from rotbench.detector.inference import Found
from rotbench.detector.samples import Source
from rotbench.files import write_atomically

_POINTS = 200
_SHOWN_IMAGES, _SHOWN_SIDE, _SHOWN_SCORE = 8, 800, 0.3


def _save(figure: Figure, path: Path) -> None:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=90)
    write_atomically(path, buffer.getvalue())


def _plain(text: str) -> str:
    return text.replace("$", r"\$")


def draw_curves(path: Path, runs: Sequence[tuple[str, int, np.ndarray]]) -> None:
    """RSDet's Fig. 7, from each run's loss, head size and (steps, 2) curve."""
    heads = sorted({head for _, head, _ in runs})
    losses = list(dict.fromkeys(loss for loss, _, _ in runs))
    figure = Figure(figsize=(4.2 * (len(heads) + 1), 3.8), layout="constrained")
    *box_panels, class_panel = figure.subplots(1, len(heads) + 1)
    for loss, head, curve in runs:
        parts = np.array_split(curve, min(_POINTS, len(curve)))
        steps, index = np.cumsum([len(part) for part in parts]), losses.index(loss)
        mean, low, high = (np.array([f(part, axis=0) for part in parts]) for f in (np.mean, np.min, np.max))
        style = {"color": f"C{index}", "linewidth": 1, "linestyle": "-" if index < 10 else "--"}
        panel = box_panels[heads.index(head)]
        panel.plot(steps, mean[:, 1], label=_plain(loss), **style)
        # The band keeps the spikes that a mean would hide, and that the figure is about.
        panel.fill_between(steps, low[:, 1], high[:, 1], color=style["color"], alpha=0.12, linewidth=0)
        class_panel.plot(steps, mean[:, 0], **style)
    for panel, head in zip(box_panels, heads, strict=True):
        lines = {line.get_label(): line for line in panel.get_lines()}
        panel.legend(lines.values(), lines, frameon=False, loc="upper right")
        panel.set_title(f"Box loss, {'five' if head == 5 else 'eight'} parameters")
    class_panel.set_title("Focal loss")
    for panel in (*box_panels, class_panel):
        panel.set_xlabel("step")
        panel.grid(alpha=0.25)
        if panel.dataLim.y0 > 0 and panel.dataLim.y1 > 5 * panel.dataLim.y0:  # a user's loss may be negative
            panel.set_yscale("log")
            panel.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
            panel.yaxis.set_major_formatter("{x:g}")
            panel.yaxis.set_minor_formatter(NullFormatter())
    _save(figure, path)


def draw_detections(path: Path, source: Source, found: list[Found], title: str) -> None:
    """The first images that hold an object; of a large one, the part around its first."""
    shown = [i for i in range(len(found)) if len(source.held_out_objects(i).classes)][:_SHOWN_IMAGES]
    columns = min(len(shown), 4)
    rows = math.ceil(len(shown) / columns)
    figure = Figure(figsize=(12, 12 / columns * rows + 0.7), layout="constrained")
    figure.suptitle(f"{_plain(title)}: labels in white, detections scoring {_SHOWN_SCORE} or more in green")
    for place, index in enumerate(shown, 1):
        pixels, labels = source.held_out_pixels(index), source.held_out_objects(index).quads
        room = np.maximum(np.array(pixels.shape[1::-1]) - _SHOWN_SIDE, 0)
        x, y = (labels[0].mean(axis=0) - _SHOWN_SIDE / 2).clip(0, room).astype(int)
        part = pixels[y : y + _SHOWN_SIDE, x : x + _SHOWN_SIDE]
        right, bottom = x + part.shape[1], y + part.shape[0]
        panel = figure.add_subplot(rows, columns, place)
        panel.imshow(part, extent=(x, right, bottom, y))
        confident = found[index].quads[found[index].scores >= _SHOWN_SCORE].reshape(-1, 4, 2)
        for quads, colour, width in ((labels, "white", 0.8), (confident, "lime", 1.3)):
            outlines = PolyCollection(list(quads), facecolors="none", edgecolors=colour, linewidths=width)
            panel.add_collection(outlines, autolim=False)
        panel.set_title(_plain(source.held_out[index]), fontsize=9)
        panel.set_axis_off()
    _save(figure, path)
