"""Options that several commands take."""

import warnings
from typing import Any

import click

from rotbench.errors import InputError, unknown


class WholeNumbers(click.ParamType):
    """One whole number or a list: `50`, `16,50,200`, `"16 50"`."""

    name = "N[,N...]"

    def __init__(self, low: int, high: int) -> None:
        self.low, self.high = low, high

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> tuple[int, ...]:
        if isinstance(value, tuple):
            return value
        parts = str(value).replace(",", " ").split() or [""]
        for part in parts:
            if not (part.isdecimal() and len(part) < 20 and self.low <= int(part) <= self.high):
                self.fail(f"{part!r} is not a whole number from {self.low} to {self.high}", param, ctx)
            if part.startswith("0"):
                self.fail(
                    f"write {value!r} without a thousands separator: commas separate values", param, ctx
                )
        return tuple(map(int, parts))


class Names(click.ParamType):
    """One name or a list of names, from a fixed set."""

    name = "NAME[,NAME...]"

    def __init__(self, choices: tuple[str, ...]) -> None:
        self.choices = choices

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return f"[{'|'.join(self.choices)}],..."

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> tuple[str, ...]:
        names = value if isinstance(value, tuple) else tuple(value.lower().replace(",", " ").split()) or ("",)
        for name in names:
            if name not in self.choices:
                self.fail(f"{name!r} is not one of {', '.join(self.choices)}", param, ctx)
        return names


loss_option = click.option(
    "--loss",
    "losses",
    multiple=True,
    metavar="LOSS",
    help="A built-in loss (kld or kld:tau=1,sqrt=false), or your own function or class (file.py:fn, "
    "package.module:fn or file.py:fn:alpha=2). Write NAME=LOSS to name it in the results. Separate values "
    "with | to run every combination, as in 'eel:k=10|100'. Repeat the option for more losses.  "
    "[default: all built-in losses]",
)
tsize_option = click.option(
    "--tsize",
    type=click.IntRange(8, 512),
    default=50,
    help="Side, in pixels, of the square grid on which the losses eel and piou draw each pair of boxes.",
)
seed_option = click.option(
    "--seed", type=click.IntRange(0, 2**63 - 1), default=0, metavar="N", help="Seed for the random boxes."
)
device_option = click.option(
    "--device",
    metavar="DEVICE",
    help="Device to run on: cpu, cuda or cuda:N.  [default: a GPU if there is one, otherwise cpu]",
)
backend_option = click.option(
    "--backend",
    type=click.Choice(["cpu", "triton"], case_sensitive=False),
    help="Use only the kernels of this backend.  [default: both in verify, and the device's own in speed]",
)


def _why_no_gpu() -> str:
    """Return PyTorch's reason for not using the GPUs that it can see, such as a driver that is too old."""
    import torch

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available() or not torch.cuda.device_count():
            return ""
    reason = str(caught[0].message).partition(" (Triggered internally")[0] if caught else ""
    return " ".join(reason.split()) or "torch.cuda.is_available() is false"


def pick_device(device: str | None, backend: str | None = None) -> str:
    import torch

    obstacle = _why_no_gpu()
    gpus = [] if obstacle else [f"cuda:{i}" for i in range(torch.cuda.device_count())]
    if device is None:
        if obstacle and backend != "cpu":
            click.echo(f"Running on the CPU, because PyTorch cannot use the GPU: {obstacle}", err=True)
        return "cuda" if gpus and backend != "cpu" else "cpu"
    if obstacle and device.lower().startswith("cuda"):
        raise InputError(f"PyTorch cannot use the GPU: {obstacle}")
    choices = ["cpu", *(["cuda", *gpus] if gpus else [])]
    if device.lower() not in choices:
        raise unknown("device", device, choices)
    if backend == "cpu" and device.lower() != "cpu":
        raise InputError(f"--backend cpu runs on --device cpu, not {device}")
    return device.lower()
