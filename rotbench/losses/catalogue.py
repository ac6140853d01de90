"""One record per loss. Every command and every generic test finds the losses here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rotbench.losses.traits import Traits

Parameters = Mapping[str, Any]


@dataclass(frozen=True)
class Record:
    """The source and the mathematical properties of `rotloss.<name>_loss` and `rotref.<name>_loss`."""

    name: str
    summary: str
    source: str
    lacks: str  # the traits that it does not have with default parameters; it has all others
    adjust: Callable[[Parameters], Traits] = lambda parameters: {}  # what other parameters change
    settings: tuple[str, ...] = ()  # between them and the defaults, every branch of the formula
    corners: bool = False  # it takes (..., 8) corners too
    on_exact_iou: bool = False
    on_log_iou: Callable[[Parameters], bool] = lambda parameters: False
    display_name: str = ""  # in legends and LaTeX tables, in place of `name`


def _in_pixels(parameters: Parameters) -> Traits:
    return {} if parameters["relative"] else {"scale": False}


def _tangent(parameters: Parameters) -> Traits:
    return _in_pixels(parameters) | ({"bounded": False} if parameters["angle"] == "tan" else {})


def _on_a_grid(parameters: Parameters) -> Traits:
    """Return the traits of a sum over pixels, which are known only for masks that the grid resolves."""
    resolved = (
        80 / parameters["tsize"] <= parameters["k"]
        and 2 <= parameters["k"] <= 100
        and 1e-4 <= parameters.get("lam", 1e-3) <= 1e-2
    )
    return {} if resolved else dict.fromkeys(("pulls", "squares", "zero", "minimum", "rotation", "smooth"))


def _squashed(parameters: Parameters) -> Traits:
    return {"zero": False} if parameters["tau"] > 1 else {}


_BASELINE = "both papers' baseline"
_RSDET = "RSDet, Qian et al. 2021"

_RECORDS = (
    Record(
        "eel",
        "energy between the boxes' ellipses on a pixel grid",
        "Elliptic Energy, Zhang et al., Eq. 1-11",
        display_name="EEL",
        lacks="squares zero minimum rotation",
        adjust=_on_a_grid,
    ),
    Record(
        "modulated_5p",
        "L1 on five numbers, the cheaper way round",
        f"{_RSDET}, Eq. 2 and 4",
        display_name="Modulated 5p",
        lacks="rotation",
        adjust=_in_pixels,
        settings=("beta=0.1,relative=false",),
    ),
    Record(
        "modulated_8p",
        "L1 on corners, the cheapest of three pairings",
        f"{_RSDET}, Eq. 6",
        display_name="Modulated 8p",
        lacks="rotation",
        adjust=_in_pixels,
        settings=("beta=0.1,relative=false",),
        corners=True,
    ),
    Record(
        "l1",
        "L1 on five numbers",
        _BASELINE,
        display_name="L1",
        lacks="continuous smooth rotation rewriting",
        adjust=_in_pixels,
        settings=("relative=false",),
    ),
    Record(
        "smooth_l1",
        "smooth-L1 on five numbers",
        _BASELINE,
        display_name="Smooth L1",
        lacks="continuous smooth rotation rewriting",
        adjust=_tangent,
        settings=("angle=tan",),
    ),
    Record(
        "smooth_l1_8p",
        "smooth-L1 on ordered corners",
        "RSDet's eight-parameter baseline",
        display_name="Smooth L1 8p",
        lacks="continuous smooth rotation",
        adjust=_in_pixels,
        corners=True,
    ),
    Record(
        "skew_iou",
        "the exact overlap, with its exact gradient",
        "the ideal loss of Elliptic Energy's Fig. 1",
        display_name="SkewIoU",
        on_exact_iou=True,
        lacks="pulls",
        adjust=lambda parameters: {"pulls": parameters["mode"] in ("giou", "diou")},
        settings=("mode=square", "mode=log", "mode=giou", "mode=diou"),
        on_log_iou=lambda parameters: parameters["mode"] == "log",
    ),
    Record(
        "iou_smooth_l1",
        "−ln IoU in value, smooth-L1 in direction",
        "SCRDet, Yang et al. 2019",
        display_name="IoU-Smooth L1",
        on_exact_iou=True,
        lacks="smooth",
        on_log_iou=lambda parameters: True,
    ),
    Record(
        "piou",
        "−ln IoU of soft masks on a pixel grid",
        "PIoU, Chen et al. 2020",
        display_name="PIoU",
        lacks="pulls zero minimum rotation",
        adjust=_on_a_grid,
        on_log_iou=lambda parameters: True,
    ),
    Record(
        "gwd",
        "Wasserstein distance between Gaussians",
        "GWD, Yang et al. 2021",
        display_name="GWD",
        lacks="squares",
        adjust=lambda parameters: _squashed(parameters) | {"scale": parameters["normalize"]},
        settings=("fun=sqrt,tau=2,alpha=0.5", "fun=none,normalize=false"),
    ),
    Record(
        "kld",
        "Kullback-Leibler divergence between Gaussians",
        "KLD, Yang et al. 2021",
        display_name="KLD",
        lacks="squares",
        adjust=_squashed,
        settings=(
            "tau=1,sqrt=false",
            "fun=sqrt,tau=1,sqrt=false,direction=pred_target,scale=2",
            "fun=none,alpha=0.5,direction=mean",
            "direction=max",
            "direction=min",
        ),
    ),
    Record(
        "kfiou",
        "overlap by a Kalman filter, plus a centre term",
        "KFIoU, Yang et al. 2023",
        display_name="KFIoU",
        lacks="squares zero rotation",
        settings=("fun=ln", "fun=exp"),
    ),
    Record(
        "probiou",
        "Hellinger distance between Gaussians",
        "ProbIoU, Llerena et al. 2021",
        display_name="ProbIoU",
        lacks="squares",
        adjust=lambda parameters: {"scale": parameters["floor"] == 0},
        settings=("floor=0.01",),
    ),
    Record(
        "bcd",
        "Bhattacharyya distance between Gaussians",
        "MMRotate's GDLoss_v1",
        display_name="BCD",
        lacks="squares",
        adjust=lambda parameters: {"zero": parameters["tau"] == 1},
        settings=("fun=log1p,tau=2", "fun=none"),
    ),
    Record(
        "mgiou",
        "GIoU of the projections on the boxes' axes",
        "MGIoU, Le et al. 2025",
        display_name="MGIoU",
        lacks="",
        corners=True,
    ),
)

RECORDS = {record.name: record for record in _RECORDS}
