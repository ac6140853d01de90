"""Draw the two soft ellipses that the Elliptic Energy Loss makes of a pair of boxes."""

from matplotlib.figure import Figure
from matplotlib.patches import Polygon

from rotbench.curves.measure import Masks
from rotbench.losses.names import loss_names
from rotbench.output.canvas import add_legend, literal, new_figure
from rotref.corners import box_corners

_COLOURS = {"target": "#0072B2", "prediction": "#D55E00"}


def draw_masks(masks: Masks) -> Figure:
    figure, panels = new_figure(1, 3, (3.5, 2.9))
    target, pred, tsize = masks.images["target"], masks.images["prediction"], masks.eel.parameters["tsize"]
    images = (
        ("target's mask", target, "Blues", 0),
        ("prediction's mask", pred, "Oranges", 0),
        ("target − prediction", target - pred, "RdBu", -1),
    )
    for axes, (title, image, colours, low) in zip(panels, images, strict=True):
        extent = (0, tsize, tsize, 0)  # y runs down, as in an image
        drawn = axes.imshow(image, colours, vmin=low, vmax=1, extent=extent, interpolation="nearest")
        bar = axes.inset_axes((1.05, 0, 0.05, 1))  # an inset moves with its panel on a narrow page
        figure.colorbar(drawn, cax=bar).ax.tick_params(labelsize=8)
        for name, colour in _COLOURS.items():
            corners = box_corners(masks.boxes[name][None]).reshape(4, 2)
            axes.add_patch(Polygon(corners, fill=False, edgecolor=colour, linewidth=1.2, label=name))
        axes.set_title(title, fontsize=10)
        axes.spines[:].set_visible(True)
        axes.grid(False)
    name = loss_names([masks.eel.label])[masks.eel.label].display
    figure.suptitle(
        f"{literal(name)} on {tsize} × {tsize} pixels, k = {masks.eel.parameters['k']:g}:"
        f" loss {masks.value:.3g} at IoU {masks.iou:.2f}",
        fontsize=10,
    )
    add_legend(figure)
    return figure
