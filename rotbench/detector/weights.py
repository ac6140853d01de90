"""The weights that a ResNet starts from."""

from pathlib import Path

import torch
from torch import Tensor
from torchvision import models

from rotbench.detector.storage import file_digest, load_tensors
from rotbench.errors import InputError, describe_exception

State = dict[str, Tensor]


def identify(weights: str | None) -> str | None:
    """A file is known by its content, so that a run still resumes when it has moved."""
    if weights in (None, "imagenet", "none"):
        return weights
    return f"file {file_digest(Path(weights))[:16]}"


def _download(backbone: str) -> State:
    try:
        return dict(models.get_model_weights(backbone)["IMAGENET1K_V1"].get_state_dict(check_hash=True))
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"cannot download the ImageNet weights of {backbone} ({describe_exception(error)});"
            " give --weights FILE or --weights none"
        ) from error


def load_weights(backbone: str, weights: str) -> State | None:
    """From "imagenet", "none" or a file: exactly what the backbone's body holds."""
    if weights == "none":
        return None
    if weights.startswith("file ") and not Path(weights).exists():  # as a folder's settings name it
        raise InputError("the runs in this folder began from a file; give it again as --weights")
    state = _download(backbone) if weights == "imagenet" else load_tensors(Path(weights))
    with torch.device("meta"):
        wanted = models.get_model(backbone).state_dict()

    def shapes(tensors: dict) -> dict:
        return {
            name: getattr(tensor, "shape", None)
            for name, tensor in tensors.items()
            if not str(name).startswith("fc.") and not str(name).endswith("num_batches_tracked")
        }

    if shapes(state) != shapes(wanted):
        raise InputError(f"{weights} is not the state dict of torchvision's {backbone}")
    return {name: state[name] for name in shapes(wanted)}
