"""MMRotate's and Ultralytics' own functions fuse behind a wrapper that only adapts their arguments."""

import pytest
import torch

import rotloss
from tests.pairs import nearby_pairs, value_and_gradient
from tests.rotloss.integrations.frameworks import prepare_mmrotate, prepare_ultralytics

prepare_mmrotate()
prepare_ultralytics()

from mmrotate.models.losses import gaussian_dist_loss as gaussians  # noqa: E402
from ultralytics.utils.metrics import probiou  # noqa: E402


def adapted(function):
    def loss(pred, target, tau=1.0, alpha=1.0):
        boxes = map(gaussians.xy_wh_r_2_xy_sigma, (pred, target))
        return function(*boxes, tau=tau, alpha=alpha, reduction="none")

    return loss


PEERS = {
    "gwd": adapted(gaussians.gwd_loss),
    "kld": adapted(gaussians.kld_loss),
    "jd": adapted(gaussians.jd_loss),
    "probiou": lambda pred, target, tau, alpha: 1 - probiou(pred, target, CIoU=True, eps=1e-7 * alpha),
}


@pytest.mark.parametrize("name", PEERS)
def test_a_peer_s_function_fuses(name):
    fused, pairs = rotloss.fuse(PEERS[name]), nearby_pairs(200, dtype=torch.float64)
    for numbers in ({"tau": 1.0, "alpha": 1.0}, {"tau": 2.0, "alpha": 0.5}, {"tau": 0.0, "alpha": 1.0}):
        value, gradient = value_and_gradient(PEERS[name], *pairs, **numbers)
        got = value_and_gradient(fused, *pairs, reduction="none", **numbers)
        torch.testing.assert_close(got, (value.view(-1), gradient))
