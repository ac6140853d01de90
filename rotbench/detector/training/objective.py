"""The training objective: a focal loss on the classes, and the loss under test on the shapes."""

import torch
from torch import Tensor
from torchvision.ops import sigmoid_focal_loss

import rotloss
from rotbench.detector.data.batches import TrainingBatch
from rotbench.detector.model.coding import as_quads
from rotbench.detector.model.network import Stage
from rotbench.detector.training.assignment import IGNORED
from rotbench.detector.training.loss_state import LossState, parameters_behind, seed_everything
from rotbench.errors import InputError, describe_exception
from rotbench.losses.loss import Loss


def head_size(loss: Loss, given: int | None) -> int:
    if given == 8 and loss.takes_quads is False:
        raise InputError(f"{loss.label} takes boxes, not corners, so it cannot train --head 8")
    return given or (8 if loss.takes_quads else 5)


def box_loss(loss: Loss, pred: Tensor, target: Tensor, anchors: Tensor) -> Tensor:
    """Return the sum of the loss over the pairs."""
    if not len(pred):  # a user's function need not take empty input, but every process needs a gradient
        return pred.sum()
    try:
        return loss(pred, target, anchors).sum()
    except Exception as error:
        if not loss.users_code:
            raise
        raise InputError(
            f"{loss.label} failed on two {tuple(pred.shape)} tensors: {describe_exception(error)}"
        ) from error


def try_out(loss: Loss, head: int | None, device: torch.device) -> LossState:
    """Call a loss once, so that a loss that cannot train fails before any run has started."""
    state = LossState(loss.function if loss.users_code else None, device)
    seed_everything(0, own=state.generators)  # a lazy layer draws its parameters at the first call
    boxes = torch.tensor(
        [[40, 30, 24, 9, -0.4], [42, 31, 20, 10, -0.6], [39, 33, 28, 8, -0.3]], device=device
    )
    shapes = rotloss.order_corners(as_quads(boxes)) if head_size(loss, head) == 8 else boxes
    pred = shapes[:2].clone().requires_grad_()
    value = box_loss(loss, pred, shapes[1:], boxes[:2])
    state.learn(parameters_behind(value))
    try:
        torch.autograd.grad(value, pred)
    except RuntimeError as error:
        raise InputError(f"{loss.label} gives no gradient: {describe_exception(error)}") from error
    return state


def stage_sums(stage: Stage, batch: TrainingBatch, loss: Loss, match: Tensor) -> Tensor:
    """Return the sums of the class loss and the box loss over the batch, and the number of positives."""
    images, rows = (match >= 0).nonzero(as_tuple=True)
    objects = match[images, rows]
    wanted = torch.zeros_like(stage.logits)
    wanted[images, rows, batch.classes[objects]] = 1
    focal = (sigmoid_focal_loss(stage.logits, wanted) * (match != IGNORED)[..., None]).sum()
    targets = rotloss.order_corners(batch.quads) if stage.deltas.shape[-1] == 8 else batch.boxes
    box = box_loss(loss, stage.shapes(images, rows), targets[objects], stage.anchors[images, rows])
    return torch.stack([focal, box, focal.new_tensor(len(rows))])
