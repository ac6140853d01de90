import pytest

from rotbench.losses.names import loss_names


@pytest.mark.parametrize(
    "expected",
    [
        {"kld": "KLD", "kld:tau=1,sqrt=false": "KLD (tau=1, sqrt=false)", "smooth_l1": "Smooth L1"},
        {"losses/mine.py:fn": "fn", "pkg.mod:Loss:alpha=2": "Loss (alpha=2)", "My_loss v2": "My_loss v2"},
        {"x/a.py:fn": "a.py:fn", "x/b.py:fn": "b.py:fn", "x/b.py:other": "other"},
        {"old/a.py:fn": "old/a.py:fn", "new/a.py:fn": "new/a.py:fn"},
        {"/home/alice/old/a.py:fn": "old/a.py:fn", "/home/alice/new/a.py:fn": "new/a.py:fn"},
        {"a.py:fn:beta=1/9,file=/home/alice/w.pt": "fn (beta=1/9, file=w.pt)"},
        {"a.py:f:w=/alice/x/w.pt": "a.py:f (w=x/w.pt)", "a.py:f:w=/alice/y/w.pt": "a.py:f (w=y/w.pt)"},
        {"KLD": "KLD", "kld": "kld", "mine.py:GWD": "mine.py:GWD", "gwd": "GWD"},
    ],
)
def test_names_are_short_and_no_two_are_alike(expected):
    assert {name.text: name.display for name in loss_names(expected).values()} == expected
