"""A loss in plain PyTorch, fused into one kernel. See docs/how-to/fuse.md."""

import torch

import rotloss


def covariance(box):
    cos, sin = box[..., 4].cos(), box[..., 4].sin()
    rotation = torch.stack([cos, -sin, sin, cos], -1).unflatten(-1, (2, 2))
    return rotation @ torch.diag_embed(box[..., 2:4] ** 2 / 4) @ rotation.mT


@rotloss.fuse
def gaussian_loss(pred, target, alpha=1.0, tau=1.0):
    """The Wasserstein distance between the boxes' Gaussians, over the root of the target's area."""
    own, goal = covariance(pred), covariance(target)
    areas = pred[..., 2:4].prod(-1).abs(), target[..., 2:4].prod(-1).abs()
    traces = (own + goal).diagonal(dim1=-2, dim2=-1).sum(-1)
    cross = (own @ goal).diagonal(dim1=-2, dim2=-1).sum(-1) + areas[0] * areas[1] / 8
    shape = (traces - 2 * cross.clamp(min=1e-30).sqrt()).clamp(min=0)
    offset = (pred[..., :2] - target[..., :2]).square().sum(-1)
    distance = (offset + alpha**2 * shape) / areas[1].clamp(min=1e-12)
    return 1 - 1 / (tau + torch.log1p(distance))
