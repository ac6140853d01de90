"""What goes into the CUDA graph that times a kernel alone."""

from unittest.mock import Mock

import pytest
import torch

import rotloss
from rotbench.timing import graphs


def test_only_the_kernel_is_launched_again(monkeypatch):
    calls = pytest.importorskip("rotloss.gpu.calls")
    boxes = torch.ones(8, 5)
    launch = graphs._kernel_launches(lambda: rotloss.kld_loss(boxes, boxes, backend="triton"), boxes.device)
    monkeypatch.setattr(calls, "run", Mock())
    with torch.profiler.profile() as profile:
        launch()
    assert calls.run.call_count == 1
    assert not [event.name for event in profile.events() if event.name.startswith("aten::")]


def test_a_loss_on_the_cpu_has_no_kernel_to_time():
    boxes = torch.ones(8, 5)
    assert graphs._kernel_launches(lambda: rotloss.l1_loss(boxes, boxes), boxes.device) is None
