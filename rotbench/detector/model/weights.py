"""The pretrained weights that a ResNet starts from."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torchvision import models

from rotbench.annotations.folders import reading
from rotbench.detector.recipe import RESNETS
from rotbench.detector.storage import file_digest, load_tensors
from rotbench.errors import InputError, describe_exception

StateDict = dict[str, Tensor]


def identify_weights(weights: str) -> str:
    """Return how a recipe records `--weights`. A file is known by its content, so it may be moved."""
    if weights in ("imagenet", "none"):
        return weights
    return f"file {file_digest(Path(weights))[:16]}"


def _download(backbone: str) -> StateDict:
    try:
        return dict(models.get_model_weights(backbone)["IMAGENET1K_V1"].get_state_dict(check_hash=True))
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"cannot download the ImageNet weights of {backbone} ({describe_exception(error)});"
            " give --weights FILE or --weights none"
        ) from error


def _read_file(path: Path) -> dict[str, Any]:
    """Read a PyTorch or safetensors file. The content decides which it is, because caches rename files."""
    with reading(path), path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"  # an 8-byte length precedes a JSON header
    if not is_safetensors:
        return load_tensors(path)
    try:
        from safetensors import SafetensorError
        from safetensors.torch import load_file
    except ImportError as error:
        raise InputError(f"reading {path} needs the safetensors package: pip install safetensors") from error
    try:
        return load_file(path)
    except SafetensorError as error:
        raise InputError(f"{path} is a damaged safetensors file ({error}); download it again") from error


def _body_shapes(state: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the shape of each tensor that the detector uses."""
    return {
        name: getattr(tensor, "shape", None)
        for name, tensor in state.items()
        if not str(name).startswith("fc.") and not str(name).endswith("num_batches_tracked")
    }


def _expected_shapes(backbone: str) -> dict[str, Any]:
    with torch.device("meta"):
        return _body_shapes(models.get_model(backbone).state_dict())


def load_weights(backbone: str, weights: str) -> StateDict | None:
    """Load the weights of a ResNet, without its classifier.

    Args:
        backbone: The name of the ResNet.
        weights: `imagenet`, `none`, or the path of a PyTorch or safetensors file.

    Returns:
        The state dict, or None if `weights` is `none`.
    """
    if weights == "none":
        return None
    if weights.startswith("file ") and not Path(weights).exists():  # as a folder's settings name it
        raise InputError("the runs in this folder began from a file; give it again as --weights")
    state = _download(backbone) if weights == "imagenet" else _read_file(Path(weights))
    shapes = _body_shapes(state)
    if shapes != _expected_shapes(backbone):
        fitting = next((name for name in RESNETS if shapes == _expected_shapes(name)), None)
        advice = f"it fits --backbone {fitting}" if fitting else "use a file from torchvision or timm"
        raise InputError(f"{weights} is not the state dict of torchvision's {backbone}; {advice}")
    return {name: state[name] for name in shapes}
