"""The papers' claims about which loss is better than which."""

from typing import NamedTuple


class Claim(NamedTuple):
    better: str
    worse: str
    source: str
    gain: float  # in points of AP50 on DOTA, with RetinaNet and ResNet-50


_TABLES = {
    "RSDet, Table 1": (
        {"smooth_l1": 62.14, "modulated_5p": 64.49, "smooth_l1_8p": 65.59, "modulated_8p": 66.77},
        "modulated_5p>smooth_l1 modulated_8p>smooth_l1_8p smooth_l1_8p>smooth_l1 smooth_l1_8p>modulated_5p"
        " modulated_8p>modulated_5p",
    ),
    "Elliptic Energy, Table 3": (
        {"smooth_l1": 65.08, "gwd": 68.70, "kld": 69.39, "kfiou": 69.48, "eel": 70.31},
        "eel>smooth_l1 kld>smooth_l1 eel>gwd eel>kld eel>kfiou",
    ),
}
CLAIMS = [
    Claim(better, worse, source, round(figures[better] - figures[worse], 2))
    for source, (figures, pairs) in _TABLES.items()
    for better, worse in (pair.split(">") for pair in pairs.split())
]
