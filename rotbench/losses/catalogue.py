"""One record per loss. Every command and every generic test finds the losses here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rotbench.losses.traits import Traits

Parameters = Mapping[str, Any]


@dataclass(frozen=True)
class Record:
    """`rotloss.<name>_loss` and `rotref.<name>_loss`, and what the mathematics says of them."""

    name: str
    display_name: str  # in legends and LaTeX tables
    summary: str
    source: str
    lacks: str  # the traits that it does not have with default parameters; it has all others
    adjust: Callable[[Parameters], Traits] = lambda parameters: {}  # what other parameters change
    settings: tuple[str, ...] = ()  # between them and the defaults, every branch of the formula
    corners: bool = False  # it takes (..., 8) corners too
    on_log_iou: Callable[[Parameters], bool] = lambda parameters: False


def _in_pixels(parameters: Parameters) -> Traits:
    return {} if parameters["relative"] else {"scale": False}


def _tangent(parameters: Parameters) -> Traits:
    return _in_pixels(parameters) | ({"bounded": False} if parameters["angle"] == "tan" else {})


def _on_a_grid(parameters: Parameters) -> Traits:
    """What a sum over pixels does is known only for masks that the grid resolves."""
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
        "EEL",
        "energy between the boxes' ellipses on a pixel grid",
        "Elliptic Energy, Zhang et al., Eq. 1-11",
        lacks="squares zero minimum rotation",
        adjust=_on_a_grid,
    ),
    Record(
        "modulated_5p",
        "Modulated 5p",
        "L1 on five numbers, the cheaper way round",
        f"{_RSDET}, Eq. 2 and 4",
        lacks="rotation",
        adjust=_in_pixels,
        settings=("beta=0.1,relative=false",),
    ),
    Record(
        "modulated_8p",
        "Modulated 8p",
        "L1 on corners, the cheapest of three pairings",
        f"{_RSDET}, Eq. 6",
        lacks="rotation",
        adjust=_in_pixels,
        settings=("beta=0.1,relative=false",),
        corners=True,
    ),
    Record(
        "l1",
        "L1",
        "L1 on five numbers",
        _BASELINE,
        lacks="continuous smooth rotation rewriting",
        adjust=_in_pixels,
        settings=("relative=false",),
    ),
    Record(
        "smooth_l1",
        "Smooth L1",
        "smooth-L1 on five numbers",
        _BASELINE,
        lacks="continuous smooth rotation rewriting",
        adjust=_tangent,
        settings=("angle=tan",),
    ),
    Record(
        "smooth_l1_8p",
        "Smooth L1 8p",
        "smooth-L1 on ordered corners",
        "RSDet's eight-parameter baseline",
        lacks="continuous smooth rotation",
        adjust=_in_pixels,
        corners=True,
    ),
    Record(
        "skew_iou",
        "SkewIoU",
        "the exact overlap, with its exact gradient",
        "the ideal loss of Elliptic Energy's Fig. 1",
        lacks="pulls",
        adjust=lambda parameters: {"pulls": parameters["mode"] in ("giou", "diou")},
        settings=("mode=square", "mode=log", "mode=giou", "mode=diou"),
        on_log_iou=lambda parameters: parameters["mode"] == "log",
    ),
    Record(
        "iou_smooth_l1",
        "IoU-Smooth L1",
        "−ln IoU in value, smooth-L1 in direction",
        "SCRDet, Yang et al. 2019",
        lacks="smooth",
        on_log_iou=lambda parameters: True,
    ),
    Record(
        "piou",
        "PIoU",
        "−ln IoU of soft masks on a pixel grid",
        "PIoU, Chen et al. 2020",
        lacks="pulls zero minimum rotation",
        adjust=_on_a_grid,
        on_log_iou=lambda parameters: True,
    ),
    Record(
        "gwd",
        "GWD",
        "Wasserstein distance between Gaussians",
        "GWD, Yang et al. 2021",
        lacks="squares",
        adjust=lambda parameters: _squashed(parameters) | {"scale": parameters["normalize"]},
        settings=("fun=sqrt,tau=2,alpha=0.5", "fun=none,normalize=false"),
    ),
    Record(
        "kld",
        "KLD",
        "Kullback-Leibler divergence between Gaussians",
        "KLD, Yang et al. 2021",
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
        "KFIoU",
        "overlap by a Kalman filter, plus a centre term",
        "KFIoU, Yang et al. 2023",
        lacks="squares zero rotation",
        settings=("fun=ln", "fun=exp"),
    ),
    Record(
        "probiou",
        "ProbIoU",
        "Hellinger distance between Gaussians",
        "ProbIoU, Llerena et al. 2021",
        lacks="squares",
        adjust=lambda parameters: {"scale": parameters["floor"] == 0},
        settings=("floor=0.01",),
    ),
    Record(
        "bcd",
        "BCD",
        "Bhattacharyya distance between Gaussians",
        "MMRotate's GDLoss_v1",
        lacks="squares",
        adjust=lambda parameters: {"zero": parameters["tau"] == 1},
        settings=("fun=log1p,tau=2", "fun=none"),
    ),
    Record(
        "mgiou",
        "MGIoU",
        "GIoU of the projections on the boxes' axes",
        "MGIoU, Le et al. 2025",
        lacks="",
        corners=True,
    ),
)

RECORDS = {record.name: record for record in _RECORDS}
