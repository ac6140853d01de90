"""Hungarian matching, in plain PyTorch and with MMDetection's assigner."""

import pytest
import torch

import rotloss
import rotref
from tests.pairs import nearby_pairs
from tests.rotloss.integrations.frameworks import prepare_mmrotate

prepare_mmrotate()

from mmdet.registry import TASK_UTILS  # noqa: E402
from mmengine.structures import InstanceData  # noqa: E402
from mmrotate.structures import RotatedBoxes  # noqa: E402

from examples import hungarian_matching as example  # noqa: E402

CHAMFER = "examples.hungarian_matching:chamfer_distance"


def build_cost(name, **settings):
    return TASK_UTILS.build({"type": "rotloss.BoxCost", "name": name, **settings})


def chamfer_matrix(pred, target):
    pred, target = (RotatedBoxes(x).convert_to("qbox").vertices for x in (pred, target))
    distances = torch.cdist(pred[:, None], target[None])
    return distances.amin(-1).mean(-1) + distances.amin(-2).mean(-1)


@pytest.mark.parametrize("name", rotloss.nn.FUNCTIONS)
def test_every_built_in_loss_is_a_cost(name):
    pred, target = nearby_pairs(4)
    found = InstanceData(bboxes=pred.clone().requires_grad_())
    costs = build_cost(name, weight=3)(found, InstanceData(bboxes=RotatedBoxes(target[:3])))
    pairs = pred.repeat_interleave(3, 0).double().numpy(), target[:3].repeat(4, 1).double().numpy()
    expected = 3 * torch.tensor(getattr(rotref, f"{name}_loss")(*pairs)).view(4, 3)
    torch.testing.assert_close(costs, expected.float(), rtol=1e-4, atol=1e-4)
    assert not costs.requires_grad


def test_image_units_divide_the_lengths_by_the_longer_side():
    pred, target = nearby_pairs(5)
    instances, image = [InstanceData(bboxes=x) for x in (pred, target)], {"img_shape": (200, 400)}
    torch.testing.assert_close(build_cost(CHAMFER)(*instances), chamfer_matrix(pred, target))
    cost = build_cost(example.chamfer_distance, image_units=True)
    torch.testing.assert_close(cost(*instances, image), chamfer_matrix(pred, target) / 400)
    with pytest.raises(ValueError, match="img_shape"):
        cost(*instances)

    instances[1].bboxes = RotatedBoxes(target).convert_to("qbox")
    in_pixels = build_cost("modulated_8p", relative=False)(*instances)
    scaled = build_cost("modulated_8p", relative=False, image_units=True)(*instances, image)
    torch.testing.assert_close(scaled, in_pixels / 400)


def test_the_hungarian_assigner_finds_the_prediction_near_each_object():
    costs = [
        {"type": "mmdet.FocalLossCost", "weight": 0.1},
        {"type": "rotloss.BoxCost", "name": "kld", "tau": 1, "weight": 2},
        {"type": "rotloss.BoxCost", "name": CHAMFER, "image_units": True, "weight": 5},
    ]
    assigner = TASK_UTILS.build({"type": "mmdet.HungarianAssigner", "match_costs": costs})
    boxes, chosen = nearby_pairs(30)[1], [17, 2, 25, 9]
    # The same rectangles, written with their sides exchanged.
    objects = boxes[chosen][:, [0, 1, 3, 2, 4]] + torch.tensor([0.5, 0, 0, 0, torch.pi / 2])
    labels = InstanceData(bboxes=RotatedBoxes(objects), labels=torch.arange(4))
    found = InstanceData(bboxes=boxes, scores=torch.zeros(30, 4))
    result = assigner.assign(found, labels, {"img_shape": (256, 256)})
    assert result.gt_inds[chosen].tolist() == [1, 2, 3, 4]
    assert result.gt_inds.count_nonzero() == 4


def test_wrong_settings_are_refused_when_the_config_is_built():
    with pytest.raises(TypeError, match="no setting 'taux'"):
        build_cost("kld", taux=1)
    with pytest.raises(TypeError, match="takes no reduction"):
        build_cost("kld", reduction="sum")
    with pytest.raises(ValueError, match="weight"):
        build_cost("kld", weight=-1)


def test_the_example_learns_one_query_per_object(capsys):
    example.main()
    objects, confident, iou = (line.split(": ")[1] for line in capsys.readouterr().out.splitlines())
    assert confident == objects == "[6, 0, 3]"
    assert float(iou) > 0.9


def test_the_example_takes_a_batch_without_objects():
    outputs = torch.zeros(2, 4, 6, requires_grad=True)
    loss = example.set_loss(*example.decode(outputs), [torch.zeros(0, 5)] * 2)
    loss.backward()
    assert loss.item() == pytest.approx(0.693147)
    assert not outputs.grad[..., 1:].any()
