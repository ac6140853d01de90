"""Rotated RoIAlign. These tests need no mmcv: its values are recorded."""

import math

import pytest
import torch
from torchvision.ops import roi_align

from rotloss import roi_align as implementation
from rotloss import roi_align_rotated
from tests.rotloss.integrations.mmcv_calls import (
    recorded,
    rotated_regions,
    rotated_roi_align_calls,
    uniform,
    with_gradient,
)

REGIONS = rotated_regions()


def pool(features, regions=REGIONS, sampling_ratio=0):
    return roi_align_rotated(features, regions, (2, 3), 1 / 4, sampling_ratio, clockwise=True)


def maps(dtype=torch.float32):
    return uniform(0, -1, 1, 2, 3, 7, 9).to(dtype)


@pytest.mark.parametrize("chunk", [1 << 19, 50])
def test_values_and_gradients_match_mmcv(monkeypatch, chunk):
    monkeypatch.setattr(implementation, "_SAMPLES_PER_CHUNK", chunk)
    actual, expected = rotated_roi_align_calls(roi_align_rotated), recorded()
    torch.testing.assert_close(actual, {name: expected[name] for name in actual}, rtol=0, atol=1e-5)


@pytest.mark.parametrize("sampling_ratio", [0, 3])
def test_upright_regions_match_torchvision(sampling_ratio):
    regions = REGIONS * torch.tensor([1, 1, 1, 1, 1, 0])
    centres, sides = regions[:, 1:3], regions[:, 3:5]
    boxes = torch.cat([regions[:, :1], centres - sides / 2, centres + sides / 2], 1)
    actual = with_gradient(lambda x: pool(x, regions, sampling_ratio), 2, 35, 7, 9)
    expected = with_gradient(lambda x: roi_align(x, boxes, (2, 3), 1 / 4, sampling_ratio, True), 2, 35, 7, 9)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


def test_clockwise_is_the_convention_of_the_losses():
    """On maps that hold their own coordinates, the two bins of a region give the direction of its side w."""
    cells = torch.arange(40.0) + 0.5
    coordinates = torch.stack(torch.meshgrid(cells, cells, indexing="xy"))[None]
    region = torch.tensor([[0, 20, 18, 12, 4, 0.6]])
    first, second = roi_align_rotated(coordinates, region, (1, 2), clockwise=True)[0, :, 0].T
    torch.testing.assert_close((first + second) / 2, region[0, 1:3])
    torch.testing.assert_close(second - first, 6 * torch.tensor([math.cos(0.6), math.sin(0.6)]))


def test_first_and_second_derivatives():
    features = maps(torch.float64).requires_grad_()
    assert torch.autograd.gradcheck(pool, features, fast_mode=True)
    assert torch.autograd.gradgradcheck(pool, features, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_computed_in_float32(dtype):
    features = maps(dtype).requires_grad_()
    with torch.autocast("cpu"):
        pooled = pool(features)
    assert torch.equal(pooled, pool(features.float()).to(dtype))
    assert torch.autograd.grad(pooled.sum(), features)[0].dtype == dtype


def test_the_memory_layout_does_not_matter():
    expected = pool(maps())
    assert expected.is_contiguous()
    assert torch.equal(pool(maps().contiguous(memory_format=torch.channels_last)), expected)
    assert torch.equal(pool(maps().mT.contiguous().mT, REGIONS.T.contiguous().T), expected)


@pytest.mark.parametrize("regions", [REGIONS[:0], REGIONS[-1:]], ids=["no region", "no sample"])
def test_nothing_to_sample_gives_a_zero_gradient(regions):
    features = maps().requires_grad_()
    pooled = pool(features, regions)
    pooled.sum().backward()
    assert torch.equal(pooled, torch.zeros(len(regions), 3, 2, 3))
    assert torch.equal(features.grad, torch.zeros_like(features))


@pytest.mark.parametrize("sampling_ratio", [0, 2])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_region_that_is_not_finite_gives_nan_and_leaves_the_others_alone(sampling_ratio, value):
    regions = REGIONS.clone()
    regions[range(5), range(1, 6)] = value
    pooled = pool(maps(), regions, sampling_ratio)
    assert pooled[:5].isnan().all()
    assert torch.equal(pooled[5:], pool(maps(), REGIONS[5:], sampling_ratio))


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        *((0, index, "its image index") for index in (2, -1, 0.5, math.nan)),
        (3, -1, "its sides must not be negative"),
        (4, 1e30, "more than 4,194,304 samples"),
    ],
)
def test_a_bad_region_is_named(column, value, message):
    regions = REGIONS.clone()
    regions[3, column] = value
    with pytest.raises(ValueError, match=rf"rois\[3\].*{message}"):
        pool(maps(), regions)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("input", torch.ones(3, 7, 9)),
        ("input", torch.ones(2, 3, 7, 9, dtype=torch.uint8)),
        ("rois", REGIONS[:, 1:]),
        ("rois", [REGIONS]),
        ("output_size", 0),
        ("output_size", 2.5),
        ("output_size", (2, 2, 2)),
        ("spatial_scale", 0),
        ("sampling_ratio", 1.5),
        ("clockwise", "yes"),
    ],
)
def test_a_bad_argument_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
        roi_align_rotated(**{"input": maps(), "rois": REGIONS, "output_size": 2, name: value})


def test_a_negative_sampling_ratio_is_adaptive_as_in_mmcv_and_torchvision():
    assert torch.equal(pool(maps(), sampling_ratio=-1), pool(maps()))


def scripted_pool(features: torch.Tensor, regions: torch.Tensor):
    return roi_align_rotated(features, regions, (2, 3), 1 / 4, clockwise=True)


def export(function):
    class Pool(torch.nn.Module):
        def forward(self, features, regions):
            return function(features, regions)

    lengths = (None, {0: torch.export.Dim("regions")})
    return torch.export.export(Pool(), (maps(), REGIONS[:2]), dynamic_shapes=lengths).module()


@pytest.mark.parametrize(
    "record",
    [
        lambda function: torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True),
        lambda function: torch.jit.trace(function, (maps(), REGIONS[:2])),
        torch.jit.script,
        export,
    ],
    ids=["compile", "trace", "script", "export"],
)
def test_a_recorded_program_follows_new_regions(record):
    program = record(scripted_pool)
    actual = with_gradient(lambda x: program(x, REGIONS), 2, 3, 7, 9)
    assert torch.equal(actual, with_gradient(pool, 2, 3, 7, 9))


@pytest.mark.gpu
def test_a_gpu_agrees_with_the_cpu():
    actual = with_gradient(lambda x: pool(x.cuda(), REGIONS.cuda()).cpu(), 2, 3, 7, 9)
    torch.testing.assert_close(actual, with_gradient(pool, 2, 3, 7, 9), rtol=0, atol=1e-5)
