"""Every rotated-box loss of MMRotate and Ultralytics, fused unchanged. See docs/how-to/fuse.md."""

from functools import partial

import pytest
import torch

from rotloss import FuseError, fuse
from rotloss.conventions import convert
from tests.pairs import nearby_pairs
from tests.rotloss.fusing import agrees, behaves_alike
from tests.rotloss.integrations.frameworks import prepare_mmrotate, prepare_ultralytics

prepare_mmrotate()
prepare_ultralytics()

from mmengine import DefaultScope  # noqa: E402
from mmrotate.models import losses  # noqa: E402
from mmrotate.models.losses import gaussian_dist_loss  # noqa: E402
from ultralytics.utils.loss import RotatedBboxLoss, v8OBBLoss  # noqa: E402
from ultralytics.utils.metrics import probiou  # noqa: E402

ROWS = 40
WEIGHT = (torch.arange(ROWS, dtype=torch.float64) % 3) / 2


def boxes():
    pred, target = nearby_pairs(ROWS, dtype=torch.float64)
    return pred.requires_grad_(), target


def built(kind, **settings):
    with DefaultScope.overwrite_default_scope("mmrotate"):
        return getattr(losses, kind)(**settings)


BOX_LOSSES = [
    *(("GDLoss", {"loss_type": name}) for name in ("gwd", "kld", "jd", "kld_symmax", "kld_symmin")),
    ("GDLoss", {"loss_type": "kld", "representation": "xy_stddev_pearson", "tau": 1.0}),
    *(("GDLoss_v1", {"loss_type": name}) for name in ("gwd", "kld", "bcd")),
    *(("RotatedIoULoss", {"mode": name}) for name in ("linear", "log")),
    ("H2RBoxConsistencyLoss", {}),
]


@pytest.mark.parametrize(("kind", "settings"), BOX_LOSSES)
def test_mmrotate_s_box_losses(kind, settings):
    fused = fuse(built(kind, **settings))
    behaves_alike(fused, *boxes(), WEIGHT, avg_factor=7.0)
    behaves_alike(fused, *boxes(), 0 * WEIGHT)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("GDLoss", {"loss_type": "gwd"}),
        ("GDLoss_v1", {"loss_type": "gwd"}),
        ("RotatedIoULoss", {"mode": "log"}),
    ],
)
def test_the_other_ways_to_call_mmrotate_s_box_losses(kind, settings):
    fused = fuse(built(kind, **settings))
    behaves_alike(fused, *boxes(), WEIGHT[:, None].expand(-1, 5), reduction_override="none")
    behaves_alike(fused, *boxes())


@pytest.mark.parametrize("fun", ["none", "ln", "exp"])
def test_mmrotate_s_kf_loss(fun):
    pred, target = boxes()
    fused = fuse(built("KFLoss", fun=fun))
    behaves_alike(
        fused, pred.detach() / 99, target / 99, WEIGHT, 7.0, pred_decode=pred, targets_decode=target
    )


def test_mmrotate_s_angle_losses():
    pred, target = boxes()
    angles = [pred[:, 4:] * factor for factor in (1, 2, -1)] + [target[:, 4:], 2 * target[:, 4:]]
    behaves_alike(fuse(built("H2RBoxV2ConsistencyLoss")), *angles, WEIGHT == 0, avg_factor=7.0)
    logits, labels = ((x[:, 4:] + torch.arange(18)).sin() for x in (pred, target))
    behaves_alike(fuse(built("SmoothFocalLoss")), logits, labels.abs(), WEIGHT, 7.0)


def test_mmrotate_s_decorated_functions():
    gaussians = map(gaussian_dist_loss.xy_wh_r_2_xy_sigma, boxes())
    behaves_alike(fuse(gaussian_dist_loss.kld_loss), *gaussians, weight=WEIGHT, avg_factor=7.0, tau=2.0)


def test_mmrotate_s_spatial_border_loss_is_refused():
    pred, target = (convert(x, "radians", "corners").float() for x in boxes())
    with pytest.raises(FuseError, match="shape depends on the boxes"):
        fuse(built("SpatialBorderLoss"))(pred, target, WEIGHT)


@pytest.mark.parametrize("ciou", [False, True])
def test_ultralytics_probiou(ciou):
    agrees(fuse(probiou), *boxes(), CIoU=ciou)


@pytest.mark.parametrize("bins", [1, 4])
def test_ultralytics_box_loss(bins):
    (pred, target), fused = (x / 32 for x in boxes()), fuse(RotatedBboxLoss(bins))
    distances = (pred[:, :1] + torch.arange(4 * bins)).sin()
    points, scores, stride = target[:, :2].round(), WEIGHT[:, None] * torch.ones(3), WEIGHT[:, None] + 8
    rest = scores.sum(), WEIGHT > 0, torch.tensor([640.0, 480])
    behaves_alike(fused, distances, pred, points, target, scores, *rest, stride)
    batched = [x.view(2, ROWS // 2, -1) for x in (distances, pred, target, scores)]
    with pytest.raises(FuseError, match="one row per pair"):  # Its trainer passes points that images share.
        fused(*batched[:2], points[:20], *batched[2:], rest[0], rest[1].view(2, -1), rest[2], stride[:20])


def test_ultralytics_angle_loss_is_refused():
    fused = fuse(partial(v8OBBLoss.calculate_angle_loss, None))
    with pytest.raises(FuseError, match="number of pairs"):  # Its weight has a row for each selected pair.
        fused(*boxes(), WEIGHT > 0, WEIGHT[WEIGHT > 0], WEIGHT.sum())
