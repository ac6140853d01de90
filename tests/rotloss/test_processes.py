"""The losses under DDP, in forked workers and on several threads."""

import json
import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import rotloss
from tests import support
from tests.pairs import nearby_pairs, value_and_gradient
from tests.torchrun import torchrun

LARGE = 20_000  # rows; enough for a call to be shared among threads

needs_fork = pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")


def python(*arguments, **environment):
    done = support.python(*arguments, **environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_ddp_where_one_process_has_no_positives():
    output = torchrun("examples.pytorch_ddp")

    torch.manual_seed(0)
    features, target = torch.randn(8, 16)[:3], torch.tensor([50.0, 50.0, 40.0, 10.0, 0.3]).expand(3, 5)
    model = torch.nn.Linear(16, 5)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(3):
        optimizer.zero_grad()
        rotloss.kld_loss(target + model(features), target).backward()
        optimizer.step()
    biases = torch.tensor([json.loads(line) for line in output.splitlines() if "Gloo" not in line])
    torch.testing.assert_close(biases, model.bias.detach().expand(2, 5))


def work(seed):
    pred, target = nearby_pairs(LARGE, seed)
    overlaps = rotloss.pairwise_skew_iou(pred[:200], target[:200])
    return *value_and_gradient(rotloss.kld_loss, pred, target), overlaps


class Work(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, seed):
        return work(seed)


@needs_fork
@pytest.mark.usefixtures("two_threads")
def test_forked_workers_after_the_parent_has_used_threads():
    expected = [work(seed) for seed in range(4)]
    loader = torch.utils.data.DataLoader(
        Work(), None, num_workers=2, multiprocessing_context="fork", timeout=60
    )
    torch.testing.assert_close(list(loader), expected, rtol=0, atol=0)


FORK_WITH_THREADS_ON = """
import os, signal, torch
torch.set_num_threads(2)
torch.rand(1 << 20).exp()  # starts PyTorch's threads, which a child will lack
from tests.pairs import nearby_pairs

pairs = nearby_pairs(20_000)
{before}
if not (child := os.fork()):
    signal.alarm(30)
    import rotloss
    rotloss.l1_loss(*pairs)
    os._exit(0)
print(os.waitpid(child, 0)[1])
"""


@needs_fork
@pytest.mark.parametrize(
    "before", ["pass", "import rotloss; rotloss.l1_loss(*pairs)"], ids=["first_use", "used_before"]
)
def test_a_forked_child_that_leaves_threads_on(before):
    assert python("-c", FORK_WITH_THREADS_ON.format(before=before)).strip() == "0"


FORK_WHILE_COMPILING = """
import os, signal, sys, threading, time, rotloss
from tests.pairs import nearby_pairs


def pause_once(frame, event, argument):
    if {busy!r} in frame.f_code.co_filename + ":" + frame.f_code.co_name:
        sys.setprofile(None)
        paused.set()
        time.sleep(0.3)


paused = threading.Event()
threading.setprofile(pause_once)
threading.Thread(target=rotloss.kld_loss, args=nearby_pairs(9)).start()
assert paused.wait(60)
if not (child := os.fork()):
    signal.alarm(120)
    rotloss.l1_loss(*nearby_pairs(9))
    os._exit(0)
print(os.waitpid(child, 0)[1])
"""


@needs_fork
@pytest.mark.parametrize(
    "busy", ["llvmlite/binding/ffi", "rotloss/cpu/cache.py:write"], ids=["importing", "compiling"]
)
def test_a_child_forked_while_another_thread_compiles(busy, tmp_path):
    assert (
        python("-c", FORK_WHILE_COMPILING.format(busy=busy), ROTLOSS_CACHE_DIR=str(tmp_path)).strip() == "0"
    )


LONG_CALLS = """
import _thread, signal, threading, torch, rotloss

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with it ignored
boxes = torch.tensor([0.0, 0, 1000, 1e-3, 0]).repeat(600_000, 1)
boxes[:, 4] = torch.arange(len(boxes)) * (3 / len(boxes))  # every pair crosses, so each call takes minutes
fat = boxes + torch.tensor([0, 0, 0, 900, 0])
for call in (
    lambda n: rotloss.nms(boxes[:n], boxes[:n, 4], 0.9),
    lambda n: rotloss.piou_loss(fat[:n], fat[:n], tsize=512),
):
    call(2)
    signal.alarm(30)  # ends the process if the call runs on
    threading.Timer(0.5, _thread.interrupt_main).start()
    try:
        call(len(boxes))
    except KeyboardInterrupt:
        signal.alarm(0)
        print("stopped")
"""


def test_ctrl_c_stops_a_long_call():
    assert python("-c", LONG_CALLS).split() == ["stopped"] * 2


@pytest.mark.usefixtures("two_threads")
def test_threads_call_at_once():
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(16)))
    torch.testing.assert_close(results, [work(seed) for seed in range(16)], rtol=0, atol=0)


THREADS_COMPILE = """
from concurrent.futures import ThreadPoolExecutor
import rotloss
from tests.pairs import nearby_pairs

def call(name):
    return rotloss.nn.Loss(name)(*nearby_pairs(50)).item()

with ThreadPoolExecutor(4) as pool:
    print(list(pool.map(call, ["l1", "gwd", "l1", "gwd"])))
"""


def test_threads_make_the_first_call_at_once(tmp_path):
    expected = [rotloss.nn.Loss(name)(*nearby_pairs(50)).item() for name in ("l1", "gwd")]
    assert json.loads(python("-c", THREADS_COMPILE, ROTLOSS_CACHE_DIR=str(tmp_path))) == 2 * expected
