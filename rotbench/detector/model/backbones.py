"""Feature pyramids, and the anchors and heads that suit each of them."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from torch import nn
from torchvision import models
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.resnet import BasicBlock
from torchvision.ops import Conv2dNormActivation, FrozenBatchNorm2d
from torchvision.ops.feature_pyramid_network import ExtraFPNBlock, LastLevelMaxPool, LastLevelP6P7

from rotbench.detector.recipe import Recipe


class HeadDesign(NamedTuple):
    """The settings of the classification and regression branches."""

    depth: int  # the number of hidden layers
    batch_norm: bool = False  # with separate statistics for each level
    delta_unit: float = 1.0  # below 1, a step of the optimiser moves the boxes less
    match_ious: tuple[float, float] = (0.4, 0.5)  # background below the first, positive from the second


class Pyramid(NamedTuple):
    """A backbone with its feature pyramid, and the anchors and head that go with it."""

    network: BackboneWithFPN
    anchor_sizes: Sequence[Sequence[float]]  # for each level, starting at a stride of 8
    anchor_ratios: Sequence[float]
    head: HeadDesign


_CROP_HEAD = HeadDesign(1, batch_norm=True, delta_unit=0.1, match_ious=(0.3, 0.4))


def _small(widths: Sequence[int], channels: int) -> BackboneWithFPN:
    """Build the small backbone, with one stage and one pyramid level for each width."""
    body = nn.Sequential(Conv2dNormActivation(3, 24, kernel_size=7, stride=4))
    for before, after in pairwise([24, *widths]):
        body.append(nn.Sequential(Conv2dNormActivation(before, after, stride=2), BasicBlock(after, after)))
    levels = {str(stage): f"p{stage + 2}" for stage in range(1, len(body))}
    network = BackboneWithFPN(body, levels, list(widths), channels)
    network.fpn.extra_blocks = None
    return network


def _resnet(recipe: Recipe, norm: Callable[[int], nn.Module], channels: int, levels: int) -> BackboneWithFPN:
    """Build a ResNet with 3 to 5 pyramid levels. Its first layers are frozen if it is pretrained."""
    body = models.get_model(recipe.backbone, norm_layer=norm)
    for early in (body.conv1, body.bn1, body.layer1):
        early.requires_grad_(recipe.weights == "none")
    widths = [body.fc.in_features // divisor for divisor in (4, 2, 1)]
    coarser: ExtraFPNBlock = LastLevelP6P7(channels, channels) if levels == 5 else LastLevelMaxPool()
    network = BackboneWithFPN(
        body, {"layer2": "p3", "layer3": "p4", "layer4": "p5"}, widths, channels, coarser
    )
    if levels == 3:
        network.fpn.extra_blocks = None
    return network


def pyramid(recipe: Recipe) -> Pyramid:
    """Build the recipe's backbone, with random weights."""
    if recipe.anchor_sizes and recipe.anchor_ratios:  # the recipe trains on crops
        levels = len(recipe.anchor_sizes)
        if recipe.backbone == "small":
            network = _small((32, 64, 96, 96)[:levels], 32)
        else:
            network = _resnet(recipe, nn.BatchNorm2d, 64, levels)
        return Pyramid(network, recipe.anchor_sizes, recipe.anchor_ratios, _CROP_HEAD)
    if recipe.backbone == "small":
        return Pyramid(_small((48, 64), 48), ((16, 23), (32, 45)), (1 / 2.5, 1, 2.5), HeadDesign(2))
    # The paper's batches are too small for batch statistics. Keep ImageNet's, or else normalise by groups.
    norm = partial(nn.GroupNorm, 32) if recipe.weights == "none" else FrozenBatchNorm2d
    sizes = [[side * 2 ** (third / 3) for third in range(3)] for side in (32, 64, 128, 256, 512)]
    return Pyramid(_resnet(recipe, norm, 256, 5), sizes, (1 / 5, 1 / 3, 1 / 2, 1, 2, 3, 5), HeadDesign(4))
