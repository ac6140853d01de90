"""Ordinary pairs of boxes, for tests of what surrounds the losses."""

import torch


def nearby_pairs(count, seed=0, dtype=torch.float32):
    """(pred, target), overlapping and of a detector's sizes."""
    noise = torch.rand(2, count, 5, generator=torch.Generator().manual_seed(seed), dtype=dtype)
    target = noise[0] * torch.tensor([200, 200, 40, 20, 3]) + torch.tensor([0, 0, 20, 10, -1.5])
    return target + (noise[1] - 0.5) * torch.tensor([8, 8, 8, 4, 0.6]), target


def value_and_gradient(loss, pred, *arguments, **keywords):
    pred = pred.detach().clone().requires_grad_()
    value = loss(pred, *arguments, **keywords)
    value.sum().backward()
    return value.detach(), pred.grad


class Calling(torch.nn.Module):
    """A function of two boxes as a module, which torch.export needs."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, a, b):
        return self.function(a, b)
