"""RetinaNet with horizontal anchors, a five- or eight-parameter head, and R3Det's refinement stage."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import box_convert

from rotbench.detector.backbones import pyramid
from rotbench.detector.coding import anchor_shapes, as_quads, decode
from rotbench.detector.recipe import Recipe

_PRIOR = 0.01  # every score starts here, so that the background does not swamp the first steps
_IMAGENET_MEAN, _IMAGENET_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)


class Stage(NamedTuple):
    """One row for each image and anchor."""

    logits: Tensor  # (B, A, classes)
    deltas: Tensor  # (B, A, 5 or 8)
    start: Tensor  # (B, A, 5 or 8): the shapes that the deltas move
    anchors: Tensor  # (B, A, 5), upright

    def shapes(self, images: Tensor, rows: Tensor) -> Tensor:
        return decode(self.deltas[images, rows], self.start[images, rows], self.anchors[images, rows])


class _Branch(nn.Module):
    def __init__(self, channels: int, depth: int, anchors: int, outputs: int, bias: float = 0) -> None:
        super().__init__()
        self.outputs = outputs
        self.layers = nn.Sequential()
        for _ in range(depth):
            hidden = nn.Conv2d(channels, channels, 3, padding=1)
            # RetinaNet's 0.01 at its 256 channels; a narrower branch needs more to pass a signal on.
            nn.init.normal_(hidden.weight, std=0.01 * math.sqrt(256 / channels))
            self.layers.extend([hidden, nn.ReLU(inplace=True)])
        last = nn.Conv2d(channels, anchors * outputs, 3, padding=1)
        nn.init.normal_(last.weight, std=0.01)
        self.layers.append(last)
        for name, parameter in self.layers.named_parameters():
            if name.endswith("bias"):
                nn.init.constant_(parameter, bias if parameter is last.bias else 0)

    def forward(self, levels: list[Tensor]) -> Tensor:
        maps = [self.layers(level).permute(0, 2, 3, 1) for level in levels]
        return torch.cat([values.reshape(len(values), -1, self.outputs) for values in maps], 1)


class _Head(nn.Module):
    def __init__(self, channels: int, depth: int, anchors: int, classes: int, parameters: int) -> None:
        super().__init__()
        self.classify = _Branch(channels, depth, anchors, classes, math.log(_PRIOR / (1 - _PRIOR)))
        self.regress = _Branch(channels, depth, anchors, parameters)

    def forward(self, levels: list[Tensor], start: Tensor, anchors: Tensor) -> Stage:
        return Stage(self.classify(levels), self.regress(levels), start, anchors)


class _Realign(nn.Module):
    """Adds to each cell the features at the centre and corners of the shape that it predicted."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.wide = nn.Sequential(
            nn.Conv2d(channels, channels, (1, 5), padding=(0, 2)),
            nn.Conv2d(channels, channels, (5, 1), padding=(2, 0)),
        )
        self.narrow = nn.Conv2d(channels, channels, 1)

    def forward(self, level: Tensor, shapes: Tensor, stride: int) -> Tensor:
        corners = as_quads(shapes).unflatten(-1, (4, 2))
        cells = torch.cat([corners, corners.mean(-2, keepdim=True)], -2) / stride
        grid = (2 * cells + 1) / cells.new_tensor([level.shape[3], level.shape[2]]) - 1
        found = functional.grid_sample(self.wide(level) + self.narrow(level), grid, align_corners=False)
        return level + found.mean(-1).reshape(level.shape)


class RSDet(nn.Module):
    anchors: Tensor
    start: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, recipe: Recipe, classes: int, parameters: int) -> None:
        super().__init__()
        self.backbone, self.strides, sizes, ratios, depth = pyramid(recipe)
        channels, self.per_cell = self.backbone.out_channels, len(sizes[0]) * len(ratios)
        self.head = _Head(channels, depth, self.per_cell, classes, parameters)
        self.refine = recipe.refine
        if recipe.refine:
            self.realign = _Realign(channels)
            self.second_head = _Head(channels, depth, 1, classes, parameters)
        # The generator's own forward would guess the strides, and take 114 for 128 at a size of 800.
        grids = [[math.ceil(recipe.size / stride)] * 2 for stride in self.strides]
        generator = AnchorGenerator(sizes, (ratios,) * len(sizes))
        bounds = torch.cat(generator.grid_anchors(grids, [[stride] * 2 for stride in self.strides]))
        anchors = functional.pad(box_convert(bounds, "xyxy", "cxcywh"), (0, 1))
        for name, constant in {
            "anchors": anchors,
            "start": anchor_shapes(anchors, parameters, recipe.convention),
            "mean": torch.tensor(_IMAGENET_MEAN),
            "std": torch.tensor(_IMAGENET_STD),
        }.items():
            self.register_buffer(name, constant, persistent=False)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, pixels: Tensor) -> list[Stage]:
        """From (B, size, size, 3) bytes."""
        levels = list(self.backbone(((pixels - self.mean) / self.std).permute(0, 3, 1, 2)).values())
        first = self.head(levels, *(rows.expand(len(pixels), -1, -1) for rows in (self.start, self.anchors)))
        return [first, self._refined(levels, first)] if self.refine else [first]

    def _refined(self, levels: list[Tensor], first: Stage) -> Stage:
        """Each cell's most confident shape is its only anchor."""
        with torch.no_grad():
            best = first.logits.amax(-1).unflatten(1, (-1, self.per_cell)).argmax(-1)
            rows = best + self.per_cell * torch.arange(best.shape[1], device=best.device)
            start = first.shapes(torch.arange(len(rows), device=rows.device)[:, None], rows)
        parts = start.split([level.shape[2] * level.shape[3] for level in levels], 1)
        aligned = [self.realign(*each) for each in zip(levels, parts, self.strides, strict=True)]
        return self.second_head(aligned, start, self.anchors[rows])
