"""RetinaNet with horizontal anchors, a five- or eight-parameter head, and R3Det's refinement stage."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import box_convert

from rotbench.detector.model.backbones import Pyramid, pyramid
from rotbench.detector.model.coding import anchor_shapes, as_quads, decode
from rotbench.detector.recipe import Recipe

_PRIOR = 0.01  # every score starts here, so that the background does not swamp the first steps
_IMAGENET_MEAN, _IMAGENET_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)


def _cpu_has_bfloat16() -> bool:
    """Return whether the CPU has bfloat16 instructions. Older releases of PyTorch cannot tell."""
    return hasattr(torch.cpu, "get_capabilities") and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


class Stage(NamedTuple):
    """One row for each image and anchor."""

    logits: Tensor  # (B, A, classes)
    deltas: Tensor  # (B, A, 5 or 8)
    start: Tensor  # (B, A, 5 or 8): the shapes that the deltas move
    anchors: Tensor  # (B, A, 5), upright

    def shapes(self, images: Tensor, rows: Tensor) -> Tensor:
        return decode(self.deltas[images, rows], self.start[images, rows], self.anchors[images, rows])


class _Branch(nn.Module):
    def __init__(self, pyramid: Pyramid, anchors: int, outputs: int, bias: float = 0) -> None:
        super().__init__()
        channels, design = pyramid.network.out_channels, pyramid.head
        self.outputs = outputs
        self.layers = nn.Sequential()
        for _ in range(design.depth):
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
        norm = nn.BatchNorm2d if design.batch_norm else nn.Identity
        self.norms = nn.ModuleList(norm(channels) for _ in range(design.depth * len(pyramid.anchor_sizes)))

    def forward(self, levels: list[Tensor]) -> Tensor:
        norms, rows = iter(self.norms), []
        for values in levels:
            for layer in self.layers:
                values = layer(next(norms)(values) if isinstance(layer, nn.ReLU) else values)
            rows.append(values.permute(0, 2, 3, 1).reshape(len(values), -1, self.outputs))
        return torch.cat(rows, 1)


class _Head(nn.Module):
    def __init__(self, pyramid: Pyramid, anchors: int, classes: int, parameters: int) -> None:
        super().__init__()
        self.delta_unit = pyramid.head.delta_unit
        self.classify = _Branch(pyramid, anchors, classes, math.log(_PRIOR / (1 - _PRIOR)))
        self.regress = _Branch(pyramid, anchors, parameters)

    def forward(self, levels: list[Tensor], start: Tensor, anchors: Tensor) -> Stage:
        return Stage(self.classify(levels), self.regress(levels) * self.delta_unit, start, anchors)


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
    mean: Tensor
    std: Tensor

    def __init__(self, recipe: Recipe, classes: int, parameters: int) -> None:
        super().__init__()
        design = pyramid(recipe)
        self.backbone, sizes, ratios, head = design
        self.strides = [8 << level for level in range(len(sizes))]
        self.per_cell, self.match_ious = len(sizes[0]) * len(ratios), head.match_ious
        self.head = _Head(design, self.per_cell, classes, parameters)
        self.refine = recipe.refine
        self._bfloat16_body = recipe.has_light_resnet and _cpu_has_bfloat16()
        if recipe.refine:
            self.realign = _Realign(self.backbone.out_channels)
            self.second_head = _Head(design, 1, classes, parameters)
        self._generator = AnchorGenerator(tuple(map(tuple, sizes)), (tuple(ratios),) * len(sizes))
        self._parameters_per_box, self._convention = parameters, recipe.convention
        self._anchors: dict[tuple[int, torch.device], tuple[Tensor, Tensor]] = {}
        self.register_buffer("mean", torch.tensor(_IMAGENET_MEAN), persistent=False)
        self.register_buffer("std", torch.tensor(_IMAGENET_STD), persistent=False)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    @property
    def device(self) -> torch.device:
        return self.mean.device

    def anchors(self, side: int) -> tuple[Tensor, Tensor]:
        """Return the anchors of a square image, both in the targets' form and as upright boxes."""
        if (side, self.device) not in self._anchors:
            # The generator's own forward would guess the strides, and take 114 for 128 at a side of 800.
            grids = [[math.ceil(side / stride)] * 2 for stride in self.strides]
            bounds = self._generator.grid_anchors(grids, [[stride] * 2 for stride in self.strides])
            upright = functional.pad(box_convert(torch.cat(bounds), "xyxy", "cxcywh"), (0, 1))
            start = anchor_shapes(upright, self._parameters_per_box, self._convention)
            self._anchors[side, self.device] = start.to(self.device), upright.to(self.device)
        return self._anchors[side, self.device]

    def _normalised(self, pixels: Tensor) -> Tensor:
        # Broadcasting over whole rows is vectorised, and several times faster than over three channels.
        width = pixels.shape[2]
        rows = (
            pixels.flatten(2)
            .to(torch.float32, copy=True)
            .sub_(self.mean.repeat(width))
            .div_(self.std.repeat(width))
        )
        return rows.view(pixels.shape).permute(0, 3, 1, 2)

    def _levels(self, pixels: Tensor) -> list[Tensor]:
        """Return the feature pyramid. The pyramid and the heads always compute in float32."""
        with torch.autocast("cpu", torch.bfloat16, enabled=self._bfloat16_body):
            features = self.backbone.body(self._normalised(pixels))
        return list(self.backbone.fpn({name: level.float() for name, level in features.items()}).values())

    def forward(self, pixels: Tensor) -> list[Stage]:
        """Run the detector on uint8 images of shape (B, side, side, 3), and return each stage's output."""
        levels = self._levels(pixels)
        first = self.head(
            levels, *(rows.expand(len(pixels), -1, -1) for rows in self.anchors(pixels.shape[1]))
        )
        return [first, self._refined(levels, first)] if self.refine else [first]

    def _refined(self, levels: list[Tensor], first: Stage) -> Stage:
        """Run the second head, with each cell's most confident shape as its only anchor."""
        with torch.no_grad():
            best = first.logits.amax(-1).unflatten(1, (-1, self.per_cell)).argmax(-1)
            rows = best + self.per_cell * torch.arange(best.shape[1], device=best.device)
            start = first.shapes(torch.arange(len(rows), device=rows.device)[:, None], rows)
        parts = start.split([level.shape[2] * level.shape[3] for level in levels], 1)
        aligned = [self.realign(*each) for each in zip(levels, parts, self.strides, strict=True)]
        return self.second_head(aligned, start, first.anchors[0, rows])
