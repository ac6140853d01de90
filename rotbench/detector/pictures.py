"""The loss curves, and detections on a few held-out images."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from rotbench.detector.data.samples import Source
from rotbench.detector.model.inference import Found
from rotbench.losses.plot import labelled_styles
from rotbench.output.canvas import add_legend, literal, new_figure, new_grid, save

_POINTS = 100
_SHOWN_IMAGES, _SHOWN_SIDE, _SHOWN_SCORE = 8, 800, 0.3


def draw_curves(runs: Sequence[tuple[str, int, np.ndarray]]) -> Figure:
    """Plot the training losses as in RSDet's Fig. 7.

    Each run is its loss's label, its head size and a curve of shape (steps, 2).
    """
    heads, looks = sorted({head for _, head, _ in runs}), labelled_styles(loss for loss, _, _ in runs)
    figure, panels = new_figure(1, len(heads) + 1)
    for loss, head, curve in runs:
        parts = np.array_split(curve, min(_POINTS, len(curve)))
        steps, style = np.cumsum([len(part) for part in parts]), looks[loss]
        style["linewidth"] = 1.1
        mean, low, high = (np.array([f(part, axis=0) for part in parts]) for f in (np.mean, np.min, np.max))
        panel = panels[heads.index(head)]
        panel.plot(steps, mean[:, 1], **style)
        # The band keeps the spikes that a mean would hide, and that the figure is about.
        panel.fill_between(steps, low[:, 1], high[:, 1], color=style["color"], alpha=0.1, linewidth=0)
        panels[-1].plot(steps, mean[:, 0], **style)
    titles = [f"Box loss, {'five' if head == 5 else 'eight'} parameters" for head in heads]
    for panel, title in zip(panels, [*titles, "Focal loss"], strict=True):
        panel.set(title=title, xlabel="step")
        if panel.dataLim.y0 > 0 and panel.dataLim.y1 > 10 * panel.dataLim.y0:  # a user's may be negative
            panel.set_yscale("log")
            panel.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
            panel.yaxis.set_major_formatter("{x:g}")
            panel.yaxis.set_minor_formatter(NullFormatter())
    add_legend(figure)
    return figure


def draw_detections(path: Path, source: Source, found: list[Found], title: str) -> None:
    """Draw the detections on the first images that hold an object.

    Of a large image, only the part around its first object is shown.
    """
    shown = [i for i in range(len(found)) if len(source.held_out_objects(i).classes)][:_SHOWN_IMAGES]
    figure, panels = new_grid(len(shown), 4, (3, 3) if len(shown) > 2 else (7, 7))
    figure.suptitle(f"{literal(title)}\nlabels in white, detections scoring {_SHOWN_SCORE} or more in green")
    for panel, index in zip(panels, shown, strict=True):
        pixels, labels = source.held_out_pixels(index), source.held_out_objects(index).quads
        room = np.maximum(np.array(pixels.shape[1::-1]) - _SHOWN_SIDE, 0)
        x, y = (labels[0].mean(axis=0) - _SHOWN_SIDE / 2).clip(0, room).astype(int)
        part = pixels[y : y + _SHOWN_SIDE, x : x + _SHOWN_SIDE]
        panel.imshow(part, extent=(x, x + part.shape[1], y + part.shape[0], y))
        confident = found[index].quads[found[index].scores >= _SHOWN_SCORE].reshape(-1, 4, 2)
        for quads, colour, width in ((labels, "white", 0.8), (confident, "lime", 1.3)):
            outlines = PolyCollection(list(quads), facecolors="none", edgecolors=colour, linewidths=width)
            panel.add_collection(outlines, autolim=False)
        panel.set_title(literal(source.held_out[index]), fontsize=9)
        panel.set_axis_off()
    save(figure, path)
