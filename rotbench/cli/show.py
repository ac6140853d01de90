from importlib.util import find_spec

import click

from rotbench.errors import InputError


@click.command("show")
@click.argument("loss")
@click.option(
    "--dtype", type=click.Choice(["float32", "float64"]), default="float32", help="The boxes' type."
)
def command(loss: str, dtype: str) -> None:
    """Print the Triton source of a loss's kernel, stage by stage.

    LOSS is one of ours (eel, kld:sqrt=false) or a fused one (file.py:fn). The kernel is the one for the mean
    and its gradient. No GPU is needed.
    """
    import torch

    from rotbench.losses.under_test import resolve

    if not find_spec("triton"):
        raise InputError("show needs the triton package, which is not installed")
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
