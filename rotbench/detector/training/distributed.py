"""The processes that torchrun started, or this one alone."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch

# Its default arguments hold the process group that exists when it is imported, which DDP would do after
# `joined` made one. Gloo's threads would then outlive `destroy_process_group`, and can abort the exit.
import torch.distributed.nn
from torch import Tensor, distributed

from rotbench.errors import InputError

T = TypeVar("T")


@dataclass(frozen=True)
class Distributed:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        """Only the main process writes and prints."""
        return self.rank == 0

    def from_main(self, job: Callable[[], T]) -> T:
        """Run a job in the main process, and give every process its result or its InputError."""
        if self.size == 1:
            return job()
        outcome: list[Any] = [None]
        if self.is_main:
            try:
                outcome = [job()]
            except InputError as error:
                outcome = [error]
        distributed.broadcast_object_list(outcome)
        if isinstance(outcome[0], InputError):
            raise outcome[0]
        return outcome[0]

    def gather(self, value: T) -> list[T]:
        """Return the values of all processes in the main process, and an empty list in the others."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        distributed.gather_object(value, values if self.is_main else None)
        return values if self.is_main else []

    def total(self, values: Tensor) -> Tensor:
        values = values.detach().clone()
        if self.size > 1:
            distributed.all_reduce(values)
        return values


@contextmanager
def joined(device: str) -> Iterator[Distributed]:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "LOCAL_RANK" not in os.environ:
        yield Distributed(torch.device(device))
        return
    if device.startswith("cuda"):
        local, gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
        if device != "cuda" or int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > gpus:
            raise InputError(f"under torchrun each process takes a GPU of its own, and there are {gpus}")
        device = f"cuda:{local}"
        torch.cuda.set_device(device)
    # The others wait while the main process reads and cuts a whole data set.
    backend = "gloo" if device == "cpu" else "cpu:gloo,cuda:nccl"
    distributed.init_process_group(backend, timeout=timedelta(hours=6))
    try:
        yield Distributed(torch.device(device), distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
