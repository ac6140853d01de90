"""A fused module can take the place of the original."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch.testing import assert_close

import rotloss
from rotloss import fuse
from tests.pairs import nearby_pairs, value_and_gradient
from tests.rotloss.fusing import behaves_alike


def distance(pred, target):
    return (pred - target).abs().sum(1)


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.alpha = 1.0
        self.register_buffer("columns", torch.arange(1.0, 6))
        self.log_scale = torch.nn.Parameter(torch.tensor(0.5))
        self.mix = torch.nn.Linear(5, 1)

    def forward(self, pred, target):
        errors = (pred - target).abs() * self.columns
        values = errors.sum(1) * torch.exp(-self.log_scale) + self.log_scale + self.mix(errors)[:, 0]
        return values * self.alpha * (1 if self.training else 2)


class LikeMMRotate(torch.nn.Module):
    def __init__(self, reduction):
        super().__init__()
        self.reduction, self.loss_weight = reduction, 3.0

    def forward(self, pred, target, weight=None, avg_factor=None, reduction_override=None):
        if weight is not None and not torch.any(weight > 0):
            return (pred * weight[:, None]).sum()
        values = distance(pred, target) * (1 if weight is None else weight)
        reduction = reduction_override or self.reduction
        if reduction == "mean":
            values = values.mean() if avg_factor is None else values.sum() / (avg_factor + 1e-7)
        return self.loss_weight * (values.sum() if reduction == "sum" else values)


class LikePyTorch(torch.nn.Module):
    def __init__(self, reduction):
        super().__init__()
        self.reduction = reduction

    def forward(self, pred, target):
        values = distance(pred, target)
        return values if self.reduction == "none" else getattr(values, self.reduction)()


class Head(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.loss = 2.0, fuse(self.raw)

    def raw(self, pred, target):
        return self.gain * distance(pred, target)


WRAPS = {"fuse": fuse, "Loss": lambda module: rotloss.nn.Loss(fuse(module))}


def models(wrap):
    """Return a model with the original loss, and one with a fused copy of it."""
    original = Scaled()
    return (torch.nn.ModuleDict({"loss": x}) for x in (original, WRAPS[wrap](copy.deepcopy(original))))


@pytest.mark.parametrize("wrap", WRAPS)
def test_changes_to_the_model_reach_the_loss(wrap):
    plain, fused = models(wrap)
    for change in (
        lambda model: setattr(model.loss, "alpha", 10),
        lambda model: model.eval(),
        lambda model: setattr(model.loss, "columns", torch.ones(5)),
        lambda model: model.loss.log_scale.data.add_(1),
        lambda model: model.double(),
    ):
        change(plain), change(fused)
        pairs = nearby_pairs(5, dtype=plain.loss.columns.dtype)
        assert_close(fused.loss(*pairs), plain.loss(*pairs).mean())
        assert_close(fused.state_dict(), plain.state_dict())
    assert dict(fused.named_parameters()).keys() == dict(plain.named_parameters()).keys()


@pytest.mark.parametrize("wrap", WRAPS)
def test_checkpoints_load_in_both_directions(wrap):
    plain, fused = models(wrap)
    plain.loss.columns += 1
    fused.load_state_dict(plain.state_dict())
    assert fused.loss.columns[0] == 2
    plain.load_state_dict(fused.state_dict())
    incomplete = fused.state_dict()
    for key in list(incomplete):
        del incomplete[key]
    with pytest.raises(RuntimeError, match="Missing key"):
        fused.load_state_dict(incomplete)


@pytest.mark.parametrize("wrap", WRAPS)
def test_a_checkpoint_from_when_the_loss_had_no_keys_loads(wrap):
    _, fused = models(wrap)
    old = torch.nn.ModuleDict({"loss": torch.nn.Module()} if wrap == "Loss" else {})
    assert not fused.load_state_dict(old.state_dict()).missing_keys


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("wrap", WRAPS)
def test_a_copy_is_independent(wrap, duplicate):
    (_, model), pairs = models(wrap), nearby_pairs(5)
    before, other = model.loss(*pairs), duplicate(model)
    other.loss.alpha = 3.0
    assert_close((model.loss(*pairs), other.loss(*pairs)), (before, 3 * before))
    other.loss.columns.zero_()
    assert model.loss(*pairs) == before


def test_two_losses_can_give_one_module_different_settings():
    fused, pairs = fuse(Scaled()), nearby_pairs(5)
    double, triple = (rotloss.nn.Loss(fused, alpha=alpha) for alpha in (2.0, 3.0))
    assert_close((double(*pairs), triple(*pairs)), (2 * fused(*pairs), 3 * fused(*pairs)))


def test_it_is_still_an_instance_of_its_class_and_runs_hooks_once():
    original, calls = Scaled(), []
    original.register_forward_hook(lambda module, args, result: calls.append(result))
    fused = fuse(original)
    assert isinstance(fused, Scaled)
    assert isinstance(fused, rotloss.FusedLoss)
    assert (fused.__wrapped__, fuse(fused)) == (original, fused)
    assert [fused(*nearby_pairs(5))] == calls


@pytest.mark.parametrize("pairs", [1, 5, 20])
def test_learnable_parameters_get_their_gradients(pairs, on):
    module, (pred, target) = Scaled().to(on.device), (x.to(on.device) for x in nearby_pairs(pairs))
    options = {"reduction": "none", "backend": on.backend}
    behaves_alike(
        fuse(module), pred.requires_grad_(), target, learnable=list(module.parameters()), fused_only=options
    )


def test_a_parameter_that_gets_no_gradient_in_pytorch_gets_none():
    gain = torch.nn.Parameter(torch.ones(()))
    value_and_gradient(fuse(lambda p, t: (p[:, 0] * gain).detach() * p[:, 1]), *nearby_pairs(5))
    assert gain.grad is None


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_mmrotate_s_call_keeps_its_meaning(reduction):
    fused, (pred, target) = fuse(LikeMMRotate(reduction)), nearby_pairs(6)
    weight = torch.arange(6.0) % 3
    for args in [
        (),
        (weight,),
        (weight, 4),
        (weight, torch.tensor(4.0)),
        (0 * weight,),
        (weight, None, "none"),
    ]:
        behaves_alike(fused, pred.requires_grad_(), target, *args)
    behaves_alike(fused, pred, target, weight=weight, reduction_override="sum")


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_a_module_with_only_a_reduction_attribute_takes_mmrotate_s_call(reduction):
    fused, (pred, target) = fuse(LikePyTorch(reduction)), nearby_pairs(6)
    weight, values = torch.arange(6.0) % 3, distance(pred, target)
    behaves_alike(fused, pred.requires_grad_(), target)
    assert_close(fused(pred, target, weight, 4, "mean"), (values * weight).sum() / 4)
    assert_close(fused(pred, target, weight, reduction_override="none"), values * weight)
    fused.reduction = "sum"
    assert_close(fused(pred, target, weight), (values * weight).sum())


def test_a_fused_module_compiles_to_one_graph():
    torch._dynamo.reset()
    fused, pairs = fuse(Scaled()), nearby_pairs(5)
    compiled = torch.compile(fused, backend="aot_eager", fullgraph=True)
    for alpha in (1.0, 4.0):
        fused.alpha = alpha
        assert_close(value_and_gradient(compiled, *pairs), value_and_gradient(fused, *pairs))


def test_a_module_whose_calls_would_miss_the_kernel_is_refused():
    class Callable(torch.nn.Module):
        __call__ = staticmethod(distance)

    compiled = LikePyTorch("mean")
    compiled.compile(backend="eager")
    for module, reason in ((Callable(), "no forward method"), (compiled, "scripted or compiled")):
        with pytest.raises(rotloss.FuseError, match=reason):
            fuse(module)


def test_a_method_without_its_object_is_refused():
    with pytest.raises(rotloss.FuseError, match="Fuse the module"):
        fuse(Scaled.forward)


def test_a_module_that_holds_its_own_fused_method_is_copied_and_freed():
    head, pairs = Head(), nearby_pairs(5)
    before = head.loss(*pairs)
    for other in (copy.deepcopy(head), pickle.loads(pickle.dumps(head))):
        other.gain = 4.0
        assert_close((head.loss(*pairs), other.loss(*pairs)), (before, 2 * before))
    reference = weakref.ref(head)
    del head
    gc.collect()
    assert reference() is None
