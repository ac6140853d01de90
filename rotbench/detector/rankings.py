"""The papers' claims about which loss is better than which."""

from typing import NamedTuple


class Claim(NamedTuple):
    better: str
    worse: str
    source: str
    gain: float  # in points of AP50 on DOTA, with RetinaNet and ResNet-50


def _claims(source: str, ap50: dict[str, float], pairs: list[tuple[str, str]]) -> list[Claim]:
    return [Claim(better, worse, source, round(ap50[better] - ap50[worse], 2)) for better, worse in pairs]


_RSDET = _claims(
    "RSDet, Table 2",
    {
        "smooth_l1": 62.14,
        "iou_smooth_l1": 62.69,
        "modulated_5p": 64.49,
        "smooth_l1_8p": 65.59,
        "modulated_8p": 66.77,
    },
    [
        ("iou_smooth_l1", "smooth_l1"),
        ("modulated_5p", "smooth_l1"),
        ("modulated_5p", "iou_smooth_l1"),
        ("modulated_8p", "smooth_l1_8p"),
        ("smooth_l1_8p", "smooth_l1"),
        ("smooth_l1_8p", "modulated_5p"),
        ("modulated_8p", "modulated_5p"),
    ],
)
_ELLIPTIC_ENERGY = _claims(
    "Elliptic Energy, Table 3",
    {"smooth_l1": 65.08, "gwd": 68.70, "kld": 69.39, "kfiou": 69.48, "eel": 70.31},
    [("eel", "smooth_l1"), ("kld", "smooth_l1"), ("eel", "gwd"), ("eel", "kld"), ("eel", "kfiou")],
)
CLAIMS = _RSDET + _ELLIPTIC_ENERGY


def name_in_papers(built_in: str, folder_name: str) -> str:
    """Return the name under which a run's loss appears in the claims.

    The papers tune weights and parameters, so those do not change the name. However, RSDet lists smooth-L1 on
    the tangent of the angle as a separate loss, for which it has no AP.
    """
    return f"{built_in}:angle=tan" if "angle=tan" in folder_name else built_in
