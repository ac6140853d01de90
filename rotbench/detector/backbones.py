"""Feature pyramids, and the anchors and heads that suit each."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from torch import nn
from torchvision import models
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.resnet import BasicBlock
from torchvision.ops import Conv2dNormActivation, FrozenBatchNorm2d
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from rotbench.detector.recipe import Recipe


class HeadDesign(NamedTuple):
    depth: int
    batch_norm: bool = False  # with statistics for each level
    delta_unit: float = 1.0  # below 1, a step of the optimiser moves the boxes less
    match_ious: tuple[float, float] = (0.4, 0.5)  # background below the first, positive from the second


class Pyramid(NamedTuple):
    network: BackboneWithFPN
    anchor_sizes: Sequence[Sequence[float]]  # for each level, from a stride of 8 on
    anchor_ratios: Sequence[float]
    head: HeadDesign


def _small(widths: Sequence[int], channels: int) -> BackboneWithFPN:
    """A stage and a level for each width."""
    body = nn.Sequential(Conv2dNormActivation(3, 24, kernel_size=7, stride=4))
    for before, after in pairwise([24, *widths]):
        body.append(nn.Sequential(Conv2dNormActivation(before, after, stride=2), BasicBlock(after, after)))
    levels = {str(stage): f"p{stage + 2}" for stage in range(1, len(body))}
    network = BackboneWithFPN(body, levels, list(widths), channels)
    network.fpn.extra_blocks = None
    return network


def _resnet(name: str, pretrained: bool) -> Pyramid:
    # Batches are too small for batch statistics: keep ImageNet's, or without them normalise by groups.
    body = models.get_model(name, norm_layer=FrozenBatchNorm2d if pretrained else partial(nn.GroupNorm, 32))
    for early in (body.conv1, body.layer1):
        early.requires_grad_(not pretrained)
    levels = {"layer2": "p3", "layer3": "p4", "layer4": "p5"}
    network = BackboneWithFPN(body, levels, [512, 1024, 2048], 256, LastLevelP6P7(256, 256))
    sizes = [[side * 2 ** (third / 3) for third in range(3)] for side in (32, 64, 128, 256, 512)]
    return Pyramid(network, sizes, (1 / 5, 1 / 3, 1 / 2, 1, 2, 3, 5), HeadDesign(4))


def pyramid(recipe: Recipe) -> Pyramid:
    if recipe.backbone != "small":
        return _resnet(recipe.backbone, recipe.weights != "none")
    if not (recipe.anchor_sizes and recipe.anchor_ratios):
        return Pyramid(_small((48, 64), 48), ((16, 23), (32, 45)), (1 / 2.5, 1, 2.5), HeadDesign(2))
    network = _small((32, 64, 96, 96)[: len(recipe.anchor_sizes)], 32)
    head = HeadDesign(1, batch_norm=True, delta_unit=0.1, match_ious=(0.3, 0.4))
    return Pyramid(network, recipe.anchor_sizes, recipe.anchor_ratios, head)
