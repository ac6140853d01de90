"""Match a DETR's predictions to objects with Chamfer and KLD costs, and train on the matches. Needs SciPy."""

import torch
from scipy.optimize import linear_sum_assignment
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.nn.utils.rnn import pad_sequence

import rotloss


def corners(box):
    """Turn (..., 5) boxes into (..., 4, 2) corners."""
    x, y, w, h, angle = box.unbind(-1)
    along = torch.stack([angle.cos(), angle.sin()], -1) * w[..., None] / 2
    across = torch.stack([-angle.sin(), angle.cos()], -1) * h[..., None] / 2
    offsets = torch.stack([along + across, along - across, -along - across, across - along], -2)
    return torch.stack([x, y], -1)[..., None, :] + offsets


@rotloss.fuse
def chamfer_distance(pred, target):
    """The mean distance from each corner to the nearest corner of the other box, summed over both boxes."""
    squares = (corners(pred)[..., :, None, :] - corners(target)[..., None, :, :]).square().sum(-1)
    nearest = torch.cat([squares.amin(-1), squares.amin(-2)], -1)
    return nearest.clamp(min=1e-12).sqrt().sum(-1) / 4


kld = rotloss.nn.KLDLoss(tau=1, sqrt=False)


@torch.no_grad()
def match(logits, boxes, objects):
    """Return the (image, query) index of each matched prediction, and the box of its object.

    `logits` is (B, N), `boxes` is (B, N, 5), and `objects` is a list of B tensors of shape (M, 5).
    """
    padded = pad_sequence(objects, batch_first=True)
    costs = (
        5 * rotloss.cost_matrix(chamfer_distance, boxes, padded)
        + 2 * rotloss.cost_matrix(kld, boxes, padded)
        - logits.sigmoid()[..., None]
    ).cpu()
    matches = []
    for image, labels in enumerate(objects):
        queries, columns = linear_sum_assignment(costs[image, :, : len(labels)])  # Leave out the padding.
        matches += [(image, query, column) for query, column in zip(queries, columns, strict=True)]
    image, query, column = torch.tensor(matches, dtype=torch.long, device=boxes.device).view(-1, 3).T
    return (image, query), padded[image, column]


def set_loss(logits, boxes, objects):
    matched, targets = match(logits, boxes, objects)
    is_object = torch.zeros_like(logits)
    is_object[matched] = 1
    box_loss = 5 * chamfer_distance(boxes[matched], targets) + 2 * kld(boxes[matched], targets)
    return box_loss + binary_cross_entropy_with_logits(logits, is_object)


def decode(outputs):
    """Lengths are fractions of the image's side, so that the Chamfer distance is of the KLD's size."""
    return outputs[..., 0], torch.cat([outputs[..., 1:5].sigmoid(), outputs[..., 5:]], -1)


def main():
    torch.manual_seed(0)
    low, high = torch.tensor([0.1, 0.1, 0.15, 0.05, -1.5]), torch.tensor([0.9, 0.9, 0.3, 0.1, 1.5])
    objects = [low + (high - low) * torch.rand(count, 5) for count in (6, 0, 3)]
    # Free parameters stand in for a decoder's outputs: a logit and a box for each of 20 queries per image.
    outputs = (torch.randn(3, 20, 6) - torch.tensor([0, 0, 0, 2, 2, 0])).requires_grad_()
    optimizer = torch.optim.Adam([outputs], lr=0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 150)
    for _ in range(150):
        optimizer.zero_grad()
        set_loss(*decode(outputs), objects).backward()
        optimizer.step()
        schedule.step()

    logits, boxes = decode(outputs.detach())
    matched, targets = match(logits, boxes, objects)
    print("objects per image:", [len(labels) for labels in objects])
    print("confident queries:", (logits > 0).sum(1).tolist())
    print(f"lowest IoU of a match: {rotloss.skew_iou(boxes[matched], targets).min():.2f}")


if __name__ == "__main__":
    main()
