"""The command `rotbench show`."""

from importlib.util import find_spec

import click

from rotbench.errors import InputError


@click.command("show", epilog="\b\nExample:\n  rotbench show kld:sqrt=false")
@click.argument("loss")
@click.option(
    "--dtype", type=click.Choice(["float32", "float64"]), default="float32", help="Data type of the boxes."
)
def command(loss: str, dtype: str) -> None:
    """Print the Triton source of a loss's kernel, stage by stage.

    LOSS is a built-in loss (eel or kld:sqrt=false), or your own function decorated with @rotloss.fuse
    (file.py:fn). The command prints the kernel that computes the mean and its gradient. It needs no GPU.
    """
    import torch

    from rotbench.losses.under_test import resolve

    if not find_spec("triton"):
        raise InputError("show needs the triton package; install rotbench's triton extra")
    from rotloss.gpu import calls
    from rotloss.gpu.listing import listing

    chosen = resolve(loss)
    if not chosen.has_kernels:
        raise InputError(f"{loss} is plain PyTorch, and has no kernel: decorate it with @rotloss.fuse")
    widths = getattr(chosen, "widths", (5, 5))
    pred, target = (torch.ones(1, width, dtype=getattr(torch, dtype)) for width in widths)
    with calls.recording() as recorded:
        try:
            chosen(pred.requires_grad_(), target, reduction="mean", backend="triton")
        except Exception as error:
            raise InputError(f"{loss}: {error}") from error
    click.echo(listing(recorded[0]), nl=False)
