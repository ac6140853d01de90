"""torch.compile(fullgraph=True) gives the eager result, and does not compile once per size or value."""

from functools import partial

import pytest
import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import rotloss
import rotref
from rotloss import nn
from rotloss.conventions import convert
from tests.pairs import Calling, nearby_pairs, value_and_gradient
from tests.support import python

# More than the eight recompilations that PyTorch allows. It always sets sizes 0 and 1 apart.
SIZES = (7, 9, 12, 30, 5, 100, 2, 3, 44, 17)


@pytest.fixture(params=["aot_eager", pytest.param("inductor", marks=pytest.mark.thorough)])
def compiler(request):
    return request.param


def compilations(function, calls, compiler="aot_eager", **options):
    """Checks each call against eager, and returns how many of them had to compile."""
    torch._dynamo.reset()
    counter = CompileCounterWithBackend(compiler)
    compiled = torch.compile(function, backend=counter, fullgraph=True, **options)
    counts = set()
    for call in calls:
        torch.testing.assert_close(value_and_gradient(compiled, *call), value_and_gradient(function, *call))
        counts.add(counter.frame_count)
    return len(counts)


@pytest.mark.parametrize("name", nn.FUNCTIONS)
def test_every_module_with_changing_sizes(name):
    assert compilations(nn.Loss(name), map(nearby_pairs, SIZES), dynamic=True) == 1


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["kld", "eel", "modulated_8p"])
def test_inductor_with_changing_sizes(name):
    """Inductor sees each loss as one opaque operator, so a few kinds of loss stand for all of them."""
    assert compilations(nn.Loss(name), map(nearby_pairs, SIZES), "inductor", dynamic=True) == 1


@pytest.mark.parametrize("kind", [int, float, torch.tensor])
def test_weights_anchors_and_a_changing_avg_factor(kind, compiler):
    def loss(pred, target, weight, avg_factor):
        return 2 * rotloss.l1_loss(pred, target, anchor=target + 1, weight=weight, avg_factor=avg_factor)

    calls = [(*nearby_pairs(n), torch.arange(5.0 * n).view(n, 5) // 5 % 2, kind(n + 2.5)) for n in SIZES]
    assert compilations(loss, calls, compiler) == 2


def test_a_batch_without_positives():
    def loss(pred, target, weight, avg_factor):
        return rotloss.l1_loss(pred, target, weight=weight, avg_factor=avg_factor)

    assert compilations(loss, [(*nearby_pairs(n), torch.zeros(n), 0) for n in (4, 0, 1)]) == 3


def test_rows_chosen_by_a_mask(compiler):
    def loss(pred, target):
        positive = target[:, 0] > 150
        return rotloss.kld_loss(pred[positive], target[positive])

    assert compilations(loss, map(nearby_pairs, SIZES), compiler) == 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions_and_leading_shapes(dtype, compiler):
    pairs = (nearby_pairs(2 * n) for n in SIZES)
    calls = [(pred.to(dtype).view(2, -1, 5).transpose(0, 1), target.view(-1, 2, 5)) for pred, target in pairs]
    assert compilations(nn.L1Loss(reduction="none"), calls, compiler) == 2


def test_scheduled_parameters(compiler):
    loss = nn.EELLoss()

    def calls():
        for step in range(10):
            loss.lam, loss.k = 1e-3 / (1 + step), 10.0 + step
            yield nearby_pairs(6)

    assert compilations(loss, calls(), compiler) == 2


@pytest.mark.parametrize("kind", [int, float, torch.tensor])
def test_a_fused_loss_with_a_scheduled_number(kind, compiler):
    if kind is int and torch.__version__ < "2.10":
        pytest.skip("this PyTorch cannot compile a power whose integer exponent varies")
    fused = rotloss.fuse(lambda p, t, power: ((p - t) * p.detach()).norm(dim=-1) ** power)
    calls = [(*nearby_pairs(n), kind(2 + n % 4)) for n in SIZES]
    assert compilations(lambda p, t, power: 2 * fused(p, t, power=power), calls, compiler) == 2
    assert compilations(nn.Loss(fused, power=0.5), map(nearby_pairs, SIZES), compiler, dynamic=True) == 1


def test_weights_of_a_fused_loss(compiler):
    def loss(pred, target, weight):
        return FUSED(pred, target, weight=weight, avg_factor=weight.sum())

    calls = [(*nearby_pairs(n), torch.arange(float(n)) % 3 * (n != 12)) for n in SIZES]
    for pred, _, weight in calls:
        pred[weight == 0] = torch.nan
    assert compilations(loss, calls, compiler) == 2


def test_a_changed_option_is_not_ignored():
    loss = nn.L1Loss()

    def calls():
        for reduction in ("mean", "sum"):
            loss.reduction = reduction
            yield nearby_pairs(6)

    assert compilations(loss, calls()) == 2


FUNCTIONS = {
    "skew_iou": lambda a, b: rotloss.skew_iou(a, b) + 2 * rotloss.skew_iou(b, a),
    "pairwise_skew_iou": lambda a, b: rotloss.pairwise_skew_iou(a, b.repeat(2, 1)),
    "detached_pairwise_skew_iou": lambda a, b: rotloss.pairwise_skew_iou(a.detach(), b) * a[:, :1],
    "order_corners": lambda a, b: rotloss.order_corners(torch.cat([a, b[:, :3]], 1)) * torch.arange(8),
    "nms": lambda a, b: a[rotloss.nms(a, b[:, 0], 0.1)],
    "grouped_nms": lambda a, b: a[rotloss.nms(a, b[:, 0], 0.1, groups=b[:, 1] > 100)],
    "convert": lambda a, b: convert(a, "le90", "opencv"),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_other_functions(name, compiler):
    assert compilations(FUNCTIONS[name], map(nearby_pairs, SIZES), compiler) == 2


def test_without_gradients():
    torch._dynamo.reset()
    pred, target = nearby_pairs(5)
    with torch.no_grad():
        value = torch.compile(rotloss.kld_loss, backend="aot_eager", fullgraph=True)(pred, target)
    assert value == rotloss.kld_loss(pred, target)


FUSED = rotloss.fuse(lambda a, b, power=0.5: (a - b).norm(dim=-1) ** power)
KERNELS = {"loss": lambda a, b: rotloss.kld_loss(a, b), "fused": lambda a, b: FUSED(a, b), **FUNCTIONS}
del KERNELS["convert"]


TRACERS = {
    "jit": torch.jit.trace,
    "fx": lambda function, inputs: make_fx(function)(*inputs),
    "export": lambda function, inputs: torch.export.export(Calling(function), inputs).module(),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("name", KERNELS)
def test_other_tracers_record_the_kernel(name, tracer):
    traced, other = TRACERS[tracer](KERNELS[name], nearby_pairs(60)), nearby_pairs(60, seed=1)
    torch.testing.assert_close(traced(*other), KERNELS[name](*other))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("name", ["loss", "fused"])
def test_a_program_gives_a_gradient_that_its_example_did_not_need(name, tracer):
    traced, other = TRACERS[tracer](KERNELS[name], nearby_pairs(60)), nearby_pairs(60, seed=1)
    torch.testing.assert_close(value_and_gradient(traced, *other), value_and_gradient(KERNELS[name], *other))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_recorded_loss_gives_the_target_a_gradient(tracer):
    pred, target = nearby_pairs(6)
    traced = TRACERS[tracer](KERNELS["loss"], (pred, target))
    boxes = pred.requires_grad_(), target.requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(f(*boxes), boxes) for f in (traced, KERNELS["loss"])))


def test_a_compiled_loss_gives_every_argument_its_gradient(compiler):
    def loss(pred, target):
        return rotloss.l1_loss(
            pred, target + pred / 9, anchor=pred + 1, weight=pred[:, 4], avg_factor=pred[0, 2]
        )

    assert compilations(loss, map(nearby_pairs, SIZES), compiler) == 2


@pytest.mark.filterwarnings("ignore:.*data pointer of FakeTensor")
@pytest.mark.parametrize("function", [rotloss.skew_iou, rotloss.pairwise_skew_iou])
def test_tensors_without_numbers_never_reach_a_kernel(function):
    pairs = nearby_pairs(6)
    with FakeTensorMode() as mode:
        fakes = [mode.from_tensor(boxes) for boxes in pairs]
        shape = function(*fakes).shape
    assert shape == function(*pairs).shape
    with pytest.raises((TypeError, RuntimeError), match="FakeTensor"):
        function(*fakes)
    with pytest.raises(RuntimeError, match=r"torch\.func"):
        torch.func.functionalize(function)(*pairs)


@pytest.mark.parametrize("name", rotloss.nn.FUNCTIONS)
def test_the_reference_runs_under_vmap_as_the_error_advises(name):
    pred, target = (boxes.double() for boxes in nearby_pairs(3))
    with pytest.raises(RuntimeError, match="rotref loss with xp=torch"):
        torch.vmap(rotloss.nn.FUNCTIONS[name])(pred, target)
    reference = partial(getattr(rotref, f"{name}_loss"), xp=torch)
    gradients = torch.vmap(torch.func.grad(reference))(pred, target)
    (expected,) = torch.autograd.grad(reference(pred.requires_grad_(), target).sum(), pred)
    torch.testing.assert_close(gradients, expected)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_second_derivative_raises(backend):
    if backend == "aot_eager" and torch.__version__ < "2.10":
        pytest.skip("this PyTorch treats a compiled gradient as a constant unless it reads an input")
    torch._dynamo.reset()
    pred, target = nearby_pairs(5)
    loss = torch.compile(rotloss.kld_loss, backend=backend, fullgraph=True)(pred.requires_grad_(), target)
    with pytest.raises(RuntimeError, match=r"second derivative|double backward|create_graph"):
        (torch.autograd.grad(loss, pred, create_graph=True)[0].square().sum() + pred.sum()).backward()


def operators_and_capture(function, calls):
    """Return the library's operators in the last compiled graphs, and whether a CUDA graph may hold each."""
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph)
        return make_boxed_func(graph)

    torch._dynamo.reset()
    backend = aot_autograd(fw_compiler=keep, partition_fn=min_cut_rematerialization_partition)
    compiled = torch.compile(function, backend=backend, fullgraph=True)
    for call in calls:
        graphs.clear()
        value_and_gradient(compiled, *call)
    targets = [node.target for graph in graphs for node in graph.graph.nodes if "rotloss" in str(node.target)]
    return [torch.Tag.cudagraph_unsafe not in target.tags for target in targets]


def test_a_cuda_graph_holds_a_loss_only_while_its_numbers_are_constant():
    def loss(pred, target, tau):
        return rotloss.kld_loss(pred, target, tau=tau)

    assert operators_and_capture(loss, [(*nearby_pairs(6), 1.0)]) == [True]
    assert operators_and_capture(loss, [(*nearby_pairs(6), tau) for tau in (1.0, 2.0)]) == [False]


@pytest.mark.parametrize(("device", "capturable"), [("cpu", False), ("meta", True)])
def test_a_cuda_graph_leaves_out_an_avg_factor_on_the_host(device, capturable):
    pytest.importorskip("triton")
    boxes = torch.ones(4, 5, device="meta")

    def loss(pred, target, count):
        return rotloss.l1_loss(pred, target, avg_factor=count, backend="triton")

    assert operators_and_capture(loss, [(boxes, boxes, torch.ones((), device=device))]) == [capturable]


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*deprecated")
def test_a_traced_program_checks_the_shapes_of_new_boxes():
    pred, target = (boxes.detach() for boxes in nearby_pairs(6))
    loss = torch.jit.trace(lambda a, b: rotloss.kld_loss(a, b, reduction="none"), (pred[:1], target[:1]))
    assert torch.equal(loss(pred, target[:1]), rotloss.kld_loss(pred, target[0], reduction="none"))
    matrices = torch.jit.trace(lambda a, b: rotloss.pairwise_skew_iou(a, b), (pred[None], target[None]))
    for program, boxes in ((loss, (pred, target[:2])), (matrices, (pred.expand(3, 6, 5), target[None]))):
        with pytest.raises(RuntimeError, match="shape"):
            program(*boxes)


def test_a_cuda_graph_leaves_out_what_waits_for_the_gpu():
    assert operators_and_capture(rotloss.pairwise_skew_iou, [nearby_pairs(6)]) == [True, False]
    assert torch.Tag.cudagraph_unsafe in torch.ops.rotloss.pairs.default.tags


EAGER_CALLS = """
import sys, torch, rotloss

a, b = (torch.rand(2, 9, 5) + 1).requires_grad_()
overlap = rotloss.pairwise_skew_iou(a, b).sum() + rotloss.skew_iou(a, b).sum()
(overlap + rotloss.kld_loss(a, b.detach())).backward()
rotloss.nms(a, b[:, 0], 0.5)
print("torch._dynamo" in sys.modules)
"""


def test_eager_calls_do_not_import_dynamo():
    assert python("-c", EAGER_CALLS).stdout.strip() == "False"
