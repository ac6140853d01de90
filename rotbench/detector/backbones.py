"""Feature pyramids, and the anchors and head size that suit each."""

from functools import partial
from typing import NamedTuple

from torch import nn
from torchvision import models
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.resnet import BasicBlock
from torchvision.ops import Conv2dNormActivation, FrozenBatchNorm2d
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from rotbench.detector.recipe import Recipe


class Pyramid(NamedTuple):
    network: BackboneWithFPN
    strides: tuple[int, ...]
    anchor_sizes: tuple[tuple[float, ...], ...]  # for each level
    anchor_ratios: tuple[float, ...]
    head_depth: int


def _small() -> Pyramid:
    def stage(before: int, after: int) -> nn.Module:
        return nn.Sequential(Conv2dNormActivation(before, after, stride=2), BasicBlock(after, after))

    stem = Conv2dNormActivation(3, 24, kernel_size=7, stride=4)
    body = nn.Sequential(stem, stage(24, 48), stage(48, 64))
    network = BackboneWithFPN(body, {"1": "p3", "2": "p4"}, [48, 64], 48)
    network.fpn.extra_blocks = None
    return Pyramid(network, (8, 16), ((16, 23), (32, 45)), (1 / 2.5, 1, 2.5), head_depth=2)


def _resnet(name: str, pretrained: bool) -> Pyramid:
    # Batches are too small for batch statistics: keep ImageNet's, or without them normalise by groups.
    body = models.get_model(name, norm_layer=FrozenBatchNorm2d if pretrained else partial(nn.GroupNorm, 32))
    for early in (body.conv1, body.layer1):
        early.requires_grad_(not pretrained)
    levels = {"layer2": "p3", "layer3": "p4", "layer4": "p5"}
    network = BackboneWithFPN(body, levels, [512, 1024, 2048], 256, LastLevelP6P7(256, 256))
    strides = (8, 16, 32, 64, 128)
    sizes = tuple(tuple(4 * stride * 2 ** (third / 3) for third in range(3)) for stride in strides)
    return Pyramid(network, strides, sizes, (1 / 5, 1 / 3, 1 / 2, 1, 2, 3, 5), head_depth=4)


def pyramid(recipe: Recipe) -> Pyramid:
    return _small() if recipe.backbone == "small" else _resnet(recipe.backbone, recipe.weights != "none")
