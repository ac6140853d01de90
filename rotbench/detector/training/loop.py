"""The training loop of one run."""

import time
from dataclasses import asdict, dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from rotbench.detector.data.batches import Batches, TrainingBatch
from rotbench.detector.data.samples import Source
from rotbench.detector.model.network import RSDet
from rotbench.detector.model.weights import StateDict
from rotbench.detector.recipe import Recipe
from rotbench.detector.storage import load_checkpoint, save_checkpoint
from rotbench.detector.training.assignment import assign
from rotbench.detector.training.distributed import Distributed
from rotbench.detector.training.loss_state import LossState, seed_everything
from rotbench.detector.training.muon import Muon
from rotbench.detector.training.objective import head_size, stage_sums
from rotbench.detector.training.tally import Tally
from rotbench.losses.weighted import Weighted
from rotbench.output.progress import Progress

MAX_GRADIENT_NORM = 10.0
RESNET_LR_SCALE = 0.1  # for the ResNet itself when it trains on crops, relative to the rest of the network


@dataclass(frozen=True)
class RunSetup:
    """The settings and data that all runs of an experiment share."""

    recipe: Recipe
    source: Source
    pretrained: StateDict | None  # the main process's; the others get a copy of its model
    distributed: Distributed
    workers: int
    checkpoint_seconds: float


def _trainable(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def _optimiser(recipe: Recipe, model: RSDet) -> torch.optim.Optimizer:
    parameters = _trainable(model)
    if recipe.has_light_resnet:
        # A ResNet's filters are too large for Muon on a CPU, and pretrained ones need a lower rate.
        body = _trainable(model.backbone.body)
        in_body = set(body)
        optimiser = Muon([parameter for parameter in parameters if parameter not in in_body], recipe.lr)
        optimiser.add_param_group({"params": body, "lr_scale": RESNET_LR_SCALE})
        return optimiser
    if recipe.optimiser == "muon":
        return Muon(parameters, recipe.lr)
    if recipe.optimiser == "adamw":
        return torch.optim.AdamW(parameters, recipe.lr, weight_decay=1e-2, fused=True)
    return torch.optim.SGD(parameters, recipe.lr, momentum=0.9, weight_decay=1e-4)


class Run:
    """One loss and one seed, taken up from its checkpoint if there is one."""

    def __init__(
        self, setup: RunSetup, weighted: Weighted, loss_state: LossState, seed: int, checkpoint: Path
    ) -> None:
        loss, self.weight, self.label = weighted.loss, weighted.weight, weighted.label
        self.setup, self.loss, self.seed, self.checkpoint = setup, loss, seed, checkpoint
        self.name = f"{self.label}, seed {seed}"
        recipe, distributed = setup.recipe, setup.distributed
        self.batches = Batches(setup.source, recipe, seed, distributed.rank, distributed.size)
        self.steps = self.batches.steps
        self.head = head_size(loss, recipe.head)
        torch.manual_seed(seed)
        self.model = RSDet(recipe, len(setup.source.classes), self.head)
        if setup.pretrained:
            self.model.backbone.body.load_state_dict(setup.pretrained)
        self.model.to(distributed.device)
        self.parameters = _trainable(self.model)
        self.optimiser = _optimiser(recipe, self.model)
        self.loss_state = loss_state
        loss_state.load({})
        if loss_state.parameters:
            self.optimiser.add_param_group({"params": loss_state.parameters, "weight_decay": 0})
            self.parameters = self.parameters + loss_state.parameters
        self.tally = Tally()
        self._curve: list[list[float]] = []  # each step's class loss and box loss
        self.unsaved: list[str] = []  # the parts of the loss's state that the last checkpoint could not hold
        self.restarted = False
        if checkpoint.exists():
            state = load_checkpoint(checkpoint)
            tally, self.unsaved = Tally(**state["tally"]), state["loss_unsaved"]
            self.restarted = bool(self.unsaved) and tally.step < self.steps and not tally.stuck
            if not self.restarted:
                self._restore(state)

    def _restore(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.loss_state.load(state)
        self.optimiser.load_state_dict(state["optimiser"])
        self.tally, self._curve = Tally(**state["tally"]), state["curve"].tolist()

    @property
    def curve(self) -> Tensor:
        return torch.tensor(self._curve).reshape(-1, 2)

    def _save(self) -> None:
        state: dict[str, Any] = {
            "recipe": self.setup.recipe.settings,
            "classes": list(self.setup.source.classes),
            "head": self.head,
            "loss": self.label,
            "seed": self.seed,
            "tally": asdict(self.tally),
            "curve": self.curve,
            "model": self.model.state_dict(),
            **self.loss_state.save(),
            "optimiser": self.optimiser.state_dict(),
        }
        save_checkpoint(self.checkpoint, state)
        self.unsaved = state["loss_unsaved"]

    def _step(self, network: nn.Module, batch: TrainingBatch) -> None:
        recipe, distributed, tally = self.setup.recipe, self.setup.distributed, self.tally
        if self.loss.users_code:  # so that a resumed run draws the same random numbers
            seed_everything(self.seed, tally.step, distributed.rank, own=self.loss_state.generators)
        if tally.step >= self.batches.in_epochs:
            self.model.eval()  # batch norm keeps its statistics
        stages = network(batch.pixels)
        sums = torch.stack(
            [
                stage_sums(stage, batch, self.loss, assign(stage, batch, i > 0, self.model.match_ious))
                for i, stage in enumerate(stages)
            ]
        )
        totals = distributed.total(sums)
        positives = totals[:, 2:].clamp(min=1)
        # Gradients are averaged over processes, and this makes that the gradient of the whole batch.
        class_loss, box_loss = (sums[:, :2] * distributed.size / positives).sum(0)
        self.optimiser.zero_grad()
        (class_loss + recipe.box_weight * self.weight * box_loss).backward()
        for parameter in self.loss_state.parameters:  # DistributedDataParallel averages only the network's
            own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            parameter.grad = distributed.total(own) / distributed.size
        if nn.utils.clip_grad_norm_(self.parameters, MAX_GRADIENT_NORM, foreach=True).isfinite():
            for group in self.optimiser.param_groups:
                group["lr"] = recipe.lr_at(tally.step / self.batches.in_epochs) * group.get("lr_scale", 1)
            self.optimiser.step()
            tally.skipped_in_a_row = 0
        else:
            tally.skipped += 1
            tally.skipped_in_a_row += 1
        self._curve.append((totals[:, :2] / positives).sum(0).tolist())
        tally.step += 1

    def _status(self) -> str:
        class_loss, box_loss = torch.tensor(self._curve[-20:]).mean(0).tolist()
        step = self.tally.step
        left = timedelta(seconds=round(self.tally.seconds / step * (self.steps - step)))
        epoch = f"epoch {(step - 1) // self.batches.per_epoch + 1}/{self.setup.recipe.epochs}"
        part = epoch if step <= self.batches.in_epochs else "wide crops"
        status = f"{self.name}: {part}, class {class_loss:.3f}, box {box_loss:.3f}, {left} left"
        return f"{status}, not resumable" if self.unsaved else status

    def train(self, progress: Progress) -> None:
        setup, distributed, tally = self.setup, self.setup.distributed, self.tally
        if tally.step == self.steps or tally.stuck:
            return
        network = DistributedDataParallel(self.model) if distributed.size > 1 else self.model
        loader = DataLoader(
            self.batches,
            batch_size=None,
            sampler=range(tally.step, self.steps),
            num_workers=setup.workers,
            pin_memory=distributed.device.type == "cuda",
        )
        saved = shown = time.monotonic()
        began, cpu_began = saved - tally.seconds, time.process_time() - tally.cpu_seconds
        for batch in loader:
            self._step(network, batch.to(distributed.device))
            now = time.monotonic()
            tally.seconds, tally.cpu_seconds = now - began, time.process_time() - cpu_began
            if tally.stuck:
                break
            if now - shown > 0.25:
                shown = now
                progress(self._status(), tally.step, self.steps)
            if distributed.is_main and now - saved >= setup.checkpoint_seconds:
                self._save()
                saved = time.monotonic()
        distributed.from_main(self._save)
        if (
            distributed.size > 1
        ):  # each process has batch statistics of its own, and the main process's were saved
            self._restore(load_checkpoint(self.checkpoint))
