"""Time fused losses against torch.compile, with numbers and batch sizes that change, and at a first call."""

import itertools
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
from torch import Tensor

import rotloss
from rotbench.output import environment
from rotbench.output.formats import as_markdown
from rotbench.output.tables import Document, Table

Step = Callable[[], None]
ROUNDS, STEPS_PER_ROUND = 40, 25
TAU = 1.0


def kld(pred: Tensor, target: Tensor, tau: float = 1.0) -> Tensor:
    """Compute a closed-form Kullback-Leibler loss with no guards."""
    x, y, w, h, angle = pred.unbind(1)
    x0, y0, w0, h0, angle0 = target.unbind(1)
    cos, sin = torch.cos(angle0), torch.sin(angle0)
    dx, dy = x - x0, y - y0
    along, across = dx * cos + dy * sin, dy * cos - dx * sin
    cos2, sin2 = torch.cos(angle - angle0) ** 2, torch.sin(angle - angle0) ** 2
    centre = 4 * (along**2 / w0**2 + across**2 / h0**2)
    trace = (w**2 * cos2 + h**2 * sin2) / w0**2 + (w**2 * sin2 + h**2 * cos2) / h0**2
    distance = (centre + trace) / 2 + torch.log(w0 * h0 / (w * h)) - 1
    return 1 - 1 / (tau + torch.log1p(distance))


def kld_with_global(pred: Tensor, target: Tensor) -> Tensor:
    return kld(pred, target, TAU)


class KLD(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tau = 1.0

    def forward(self, pred: Tensor, target: Tensor) -> Tensor:
        return kld(pred, target, self.tau)


def angle_bins(pred: Tensor, target: Tensor, bins: int = 180) -> Tensor:
    """Compute the cross-entropy of a circular smooth label."""
    centres = torch.arange(bins) * math.pi / bins
    own, goal = (20 * torch.cos(2 * (boxes[:, 4:] - centres)) for boxes in (pred, target))
    return -(own.log_softmax(1) * goal.softmax(1)).sum(1)


def pairs(count: int) -> tuple[Tensor, Tensor]:
    target = torch.rand(count, 5) * 50 + 10
    return (target + torch.rand(count, 5)).requires_grad_(), target


def training_step(loss: Callable[..., Tensor], sizes: list[int]) -> Step:
    """Return a function that computes the value and the gradient for the next of these batch sizes."""
    batches = itertools.cycle([pairs(size) for size in sizes])

    def step() -> None:
        pred, target = next(batches)
        pred.grad = None
        loss(pred, target).backward()

    return step


def compare(work: str, step: Step, baseline_name: str, baseline: Step) -> list[str]:
    """Time two steps in turns, and return a row with their median times."""
    samples: dict[Step, list[float]] = {step: [], baseline: []}
    for _, function in itertools.product(range(ROUNDS), samples):
        start = time.perf_counter()
        for _ in range(STEPS_PER_ROUND):
            function()
        samples[function].append((time.perf_counter() - start) / STEPS_PER_ROUND * 1e6)
    own, other = map(statistics.median, samples.values())
    is_rival = baseline_name == "torch.compile"
    ratio = f"{other / own:.1f}× as fast" if is_rival else f"{own / other:.2f}× the time"
    return [work, f"{own:.0f} µs", baseline_name, f"{other:.0f} µs", ratio]


def scheduled(place: str, increment: float) -> Step:
    """Return a step that adds `increment` to `tau` and passes it as a keyword, an attribute or a global."""
    fused = rotloss.fuse({"keyword": kld, "attribute": KLD(), "global": kld_with_global}[place])
    values = itertools.count(1.0, increment)

    def loss(pred: Tensor, target: Tensor) -> Tensor:
        global TAU
        if place == "keyword":
            return fused(pred, target, tau=next(values))
        if place == "attribute":
            vars(fused)["tau"] = next(values)
        else:
            TAU = next(values)
        return fused(pred, target)

    return training_step(loss, [512])


def steady_rows() -> list[list[str]]:
    rows, compiled = [], torch.compile(lambda pred, target: kld(pred, target).mean(), dynamic=False)
    forms = {"function": rotloss.fuse(kld), "module": rotloss.fuse(KLD())}
    for size, form in itertools.product((512, 16384), forms):
        step, baseline = (training_step(loss, [size]) for loss in (forms[form], compiled))
        rows.append(compare(f"KLD as a {form}, {size:,} pairs", step, "torch.compile", baseline))
    for place in ("keyword", "attribute", "global"):
        steps = scheduled(place, 1e-3), "a constant number", scheduled(place, 0.0)
        rows.append(compare(f"A new number in each step, as {place}", *steps))
    sizes = list(range(12, 12 + ROUNDS * STEPS_PER_ROUND))
    for form, fused in forms.items():
        step, baseline = training_step(fused, sizes), training_step(fused, [512] * len(sizes))
        rows.append(compare(f"A new batch size in each step, {form}", step, "their mean size", baseline))
    return rows


def first_call_row() -> list[str]:
    start = time.perf_counter()
    rotloss.fuse(angle_bins)(*pairs(512)).backward()
    return ["First call of a loss over 180 angle bins", f"{time.perf_counter() - start:.1f} s", "", "", ""]


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["ROTLOSS_CACHE_DIR"] = empty_cache
        rows = [first_call_row(), *steady_rows()]
    note = (
        f"Times are medians of {ROUNDS} alternating rounds of {STEPS_PER_ROUND} steps, on 512 pairs unless "
        "stated. The first call has an empty cache. The function is pure, so it is skipped unless it is "
        "given a number. The module's code runs at every step."
    )
    table = Table("Value and gradient", ["work", "fused", "baseline", "its time", "ratio"], rows, note)
    print(as_markdown(Document("fuse", [environment.headline(environment.describe()), table])), end="")
