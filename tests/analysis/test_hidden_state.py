"""What a user's code does besides computing: its state, hooks, own backward and changes of mind."""

import copy
import functools
import itertools
import os
import queue
import random

import numpy
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import graphmod as gm
from graphmod.internals import storage_id
from graphmod.tracing.kernels import MetaKernels
from tests.support import (
    Function,
    assert_close,
    assert_ran_whole,
    assert_same_call,
    assert_wholly_split,
    latest_placements,
    parallel_pair,
)

pytestmark = pytest.mark.usefixtures("float64")


def between_linears(module):
    return nn.Sequential(nn.Linear(3, 3), module, nn.Linear(3, 2))


class Stateful(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.calls, self.seen, self.counts = kind, 0, [], numpy.zeros(1)
        self.register_buffer("total", torch.zeros(3))
        self.weight = nn.Parameter(torch.full((3,), 2.0))

    def forward(self, x):
        if self.kind == "counter":
            self.calls += 1
        elif self.kind == "list":
            self.seen.append(len(x))
        elif self.kind == "array":
            self.counts += len(x)
        elif self.kind == "buffer in place":
            self.total.add_(x.detach().sum(0))
        elif self.kind == "buffer replaced":
            self.total = 0.5 * self.total + x.detach().mean(0)
        elif self.kind == "buffer from the size":
            self.total += len(x)
        elif self.kind == "weight through data":
            self.weight.data.mul_(0.9)
        elif self.kind == "weight's data replaced":
            self.weight.data = self.weight.data * 0.9
        elif self.kind == "step counter":
            self.total += 1
        return x * self.weight.clone() + self.total.clone() + self.calls


KINDS = [
    "counter",
    "list",
    "array",
    "buffer in place",
    "buffer replaced",
    "buffer from the size",
    "weight through data",
    "weight's data replaced",
    "step counter",
]


@pytest.mark.parametrize("kind", KINDS)
def test_a_module_that_updates_itself_ends_as_on_one_device(kind, devices):
    model, reference = parallel_pair(between_linears(Stateful(kind)), devices, torch.randn(8, 3))
    for rows in (8, 8, 5):
        assert_same_call(model, reference, torch.randn(rows, 3))
    ours, theirs = model.module[1], reference[1]
    assert (ours.calls, ours.seen, ours.counts) == (theirs.calls, theirs.seen, theirs.counts)
    placements = latest_placements(model)
    assert placements["0"] == placements["2"] == len(devices)
    assert (placements["1"] == len(devices)) == (kind == "step counter")


def test_spectral_norm_iterates_once_and_stays_split(devices):
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3))
    model, reference = parallel_pair(between_linears(layer), devices)
    for _ in range(3):
        assert_same_call(model, reference, torch.randn(8, 3))
    assert_wholly_split(model, len(devices))


def test_a_write_to_a_temporary_is_not_taken_for_one_to_a_later_tensor():
    with MetaKernels(lambda tensor: tensor) as kernels:
        for _ in range(50):
            torch.empty(3).fill_(1)
    assert kernels.written.isdisjoint(map(storage_id, [torch.empty(3, device="meta") for _ in range(500)]))


def test_an_embedding_that_renormalises_its_rows_does_so_in_the_original(devices):
    model, reference = parallel_pair(nn.Embedding(9, 3, max_norm=0.5), devices)
    assert_same_call(model, reference, torch.randint(9, (8, 2)))
    assert_ran_whole(model)


def test_what_held_in_eval_is_not_assumed_in_train(devices):
    mixer = Function(lambda self, x: x - x.mean(0) if self.training else x, unused=nn.Identity())
    model, reference = parallel_pair(between_linears(mixer).eval(), devices, torch.randn(8, 3))
    for training in (False, True, False, True):
        assert_same_call(model.train(training), reference.train(training), torch.randn(8, 3))
        assert (latest_placements(model)["1"] == len(devices)) != training


def test_what_held_for_the_example_is_not_assumed_for_another_batch(devices):
    mixer = Function(lambda x: x - x.mean(0) if len(x) > 10 else x)
    model, reference = parallel_pair(between_linears(mixer), devices, torch.randn(8, 3))
    for rows in (8, 12, 8):
        assert_same_call(model, reference, torch.randn(rows, 3))
        assert (latest_placements(model)["1"] == len(devices)) == (rows == 8)


def test_an_attribute_changed_later_is_obeyed(devices):
    mixer = Function(lambda self, x: x.softmax(self.options["dim"]) * self.scale, options={"dim": 1}, scale=1.0)
    model, reference = parallel_pair(between_linears(mixer), devices)
    for dim, scale in ((1, 1.0), (1, 2.0), (0, 2.0), (1, 3.0)):
        for each in (model.module[1], reference[1]):
            each.options["dim"], each.scale = dim, scale
        assert_same_call(model, reference, torch.randn(8, 3))
        assert (latest_placements(model)["1"] == len(devices)) == (dim == 1)


def test_a_switch_that_no_analysis_can_see_is_caught_while_running(devices, monkeypatch):
    mixer = Function(lambda x: x.flip(0) if os.environ.get("MIX_ROWS") else x.flip(1))
    model, reference = parallel_pair(nn.Sequential(nn.BatchNorm1d(3), mixer), devices)
    assert_same_call(model, reference, torch.randn(8, 3))
    assert_wholly_split(model, len(devices))
    monkeypatch.setenv("MIX_ROWS", "1")
    assert_same_call(model, reference, torch.randn(8, 3))  # The BatchNorm before it has counted this batch once.
    assert_ran_whole(model, "flip")


def test_a_branch_on_a_weight_stays_split_and_follows_the_weight(devices):
    gate = Function(lambda self, x: x.sin() if self.gate.sum() > 0 else x.cos(), gate=nn.Parameter(torch.ones(2)))
    model, reference = parallel_pair(between_linears(gate), devices)
    for _ in range(3):
        assert_same_call(model, reference, torch.randn(8, 3))
        assert_wholly_split(model, len(devices))
        for each in (model.module[1], reference[1]):
            each.gate.data.neg_()


@pytest.mark.parametrize("source", [random, numpy.random])
def test_python_random_numbers_are_drawn_once_for_the_batch(source, devices):
    model, reference = parallel_pair(between_linears(Function(lambda x: x * source.random())), devices)
    x = torch.randn(8, 3)
    source.seed(3)
    ours = model(x), source.random()
    source.seed(3)
    assert_close(ours, (reference(x), source.random()))


def test_noise_that_all_rows_share_is_drawn_once(devices):
    model, _ = parallel_pair(Function(lambda x: x + torch.randn(3, device=x.device)), devices)
    assert len(model(torch.zeros(8, 3)).cpu().unique(dim=0)) == 1
    assert_ran_whole(model, "random numbers")


class NormalisedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return grad / grad.norm()


def hooked_tensor(x):
    y = x * 1
    y.register_hook(lambda grad: grad - grad.mean(0))
    return y


@pytest.mark.parametrize(
    "module",
    [
        Function(NormalisedGradient.apply),
        Function(lambda x: NormalisedGradient.apply(x.sin()).cos()),
        Function(
            lambda self, x: x * NormalisedGradient.apply(self.weight), weight=nn.Parameter(torch.ones(3).double())
        ),
        Function(hooked_tensor),
    ],
    ids=["function", "function inside", "function on a weight", "tensor hook"],
)
def test_a_backward_of_the_users_own_sees_the_whole_batch(module, devices):
    model, reference = parallel_pair(between_linears(copy.deepcopy(module)), devices)
    assert_same_call(model, reference, torch.randn(8, 3))
    assert latest_placements(model)["0"] == len(devices)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_users_checkpoint_recomputes_with_the_whole_batchs_statistics(reentrant, devices):
    inner = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh())
    block = Function(lambda self, x: checkpoint(self.inner, x, use_reentrant=reentrant), inner=inner)
    model, reference = parallel_pair(between_linears(block), devices, torch.randn(8, 3))
    assert_same_call(model, reference, torch.randn(8, 3))


def test_hooks_that_change_values_or_gradients_see_the_whole_batch(devices):
    model, reference = parallel_pair(between_linears(nn.Tanh()), devices)
    assert_same_call(model, reference, torch.randn(8, 3))
    for each in (model.module, reference):
        each[0].register_forward_hook(lambda module, inputs, output: output - output.mean(0))
        each[2].register_full_backward_hook(lambda module, grads, _: (grads[0] / grads[0].norm(),))
        each[2].weight.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    assert_same_call(model, reference, torch.randn(8, 3))
    assert latest_placements(model)["1"] == len(devices)


def test_a_hook_that_keeps_activations_gets_the_whole_batch_once(devices):
    model, reference = parallel_pair(between_linears(nn.Tanh()), devices)
    kept, wanted = [], {"on": False}
    model.module[1].register_forward_hook(lambda module, inputs, output: kept.append(output) if wanted["on"] else None)
    x = torch.randn(8, 3)
    model(x)
    assert_wholly_split(model, len(devices))
    wanted["on"] = True
    model(x)
    assert_close(kept, [reference[:2](x)])


def test_a_hook_that_only_logs_fires_on_each_shard_and_not_in_analysis(devices):
    module, log = between_linears(nn.Tanh()), []
    module[0].register_forward_hook(lambda layer, inputs, _: log.append((str(layer.weight.device), len(inputs[0]))))
    model = gm.parallelize(module, (torch.randn(2 * len(devices), 3),), devices=devices, strategy="data")
    assert log == []
    model(torch.randn(2 * len(devices), 3))
    assert sorted(log) == sorted((device, 2) for device in devices)


def test_a_module_reached_through_a_closure_still_gets_its_gradients_and_statistics(devices):
    def build():
        torch.manual_seed(1)
        inner = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
        return Function(lambda self, x: inner(x), inner=inner)

    model = gm.parallelize(build(), devices=devices, strategy="data")
    assert_same_call(model, build(), torch.randn(8, 3))
    assert_wholly_split(model, len(devices))


def test_a_lazy_module_is_split_once_it_has_weights(devices):
    model = gm.parallelize(nn.Sequential(nn.LazyLinear(2)), (torch.randn(8, 3),), devices=devices, strategy="data")
    x = torch.randn(8, 3)
    outputs = [model(x) for _ in range(3)]
    assert_close(outputs, [nn.functional.linear(x, *[each.cpu() for each in model.parameters()])] * 3)
    assert_wholly_split(model, len(devices))


class ThroughNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.from_numpy(numpy.sin(x.detach().cpu().numpy())).to(x.device)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos()


def by_pointer(x):
    assert x.data_ptr()
    return x.sin()


@pytest.mark.parametrize("function", [ThroughNumpy.apply, by_pointer], ids=["numpy", "pointer"])
@pytest.mark.parametrize("nested", [False, True])
def test_an_opaque_module_is_split_once_declared_row_wise(function, nested, devices):
    opaque = Function(function)
    node = Function(lambda self, x: self.opaque(x * 2) + x, opaque=opaque) if nested else opaque
    model, reference = parallel_pair(between_linears(node), devices)
    assert_same_call(model, reference, torch.randn(9, 3))
    assert_ran_whole(model)
    assert gm.rowwise(opaque) is opaque
    assert_same_call(model, reference, torch.randn(9, 3))
    assert_wholly_split(model, len(devices))


def test_a_function_can_be_declared_row_wise(devices):
    x = gm.Input(3)
    model = gm.parallelize(gm.Graph(x, gm.apply(gm.rowwise(ThroughNumpy.apply), x)), devices=devices)
    assert_same_call(model, Function(torch.sin), torch.randn(9, 3))
    assert_wholly_split(model, len(devices))


if hasattr(torch.jit, "script"):  # Torch 2.16 has no TorchScript.

    @pytest.mark.filterwarnings("ignore:`torch.jit")
    def test_a_scripted_module_runs_whole(devices):
        scripted = torch.jit.script(nn.Linear(3, 3))
        model, reference = parallel_pair(between_linears(scripted), devices, torch.randn(8, 3))
        reference[1] = nn.Linear(3, 3)
        reference[1].load_state_dict(scripted.state_dict())
        assert_same_call(model, reference, torch.randn(8, 3))
        assert_ran_whole(model, "scripted")


@functools.lru_cache
def cached_eye(size, device):
    return torch.eye(size, device=device, dtype=torch.float64)


def test_analysis_leaves_no_stand_in_in_a_cache(devices):
    cached_eye.cache_clear()
    module = Function(lambda x: x @ cached_eye(3, x.device))
    x = gm.Input(3)
    model = gm.parallelize(gm.Graph(x, x >> module), devices=devices, strategy="data")
    for each in (module, model, model, module):
        assert_close(each(batch := torch.randn(8, 3)), batch)


def test_a_stand_in_that_cannot_be_recalled_fails_loudly():
    hidden = queue.SimpleQueue()
    gm.Input(3) >> Function(lambda x: hidden.put(torch.eye(3)) or x)
    with pytest.raises(RuntimeError, match="holds no data"):
        torch.ones(3) @ hidden.get()


def test_modules_are_still_told_apart_by_identity(devices):
    def build():
        torch.manual_seed(1)
        layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(2))
        skipping = Function(
            lambda self, x: sum(layer(x) for layer in self.layers if layer in self.on), layers=layers, on=[layers[0]]
        )
        net = between_linears(skipping)
        for layer in (net[0], net[2]):
            layer.register_forward_hook(lambda module, _, output: output * 2 if module is net[0] else None)
        return net

    assert_same_call(gm.parallelize(build(), devices=devices, strategy="data"), build(), torch.randn(8, 3))


def scheduled():
    steps = itertools.count(1)
    return Function(lambda x: x * next(steps))


def counted_by_a_log():
    log = []
    return Function(lambda x: log.append(1) or x * len(log))


def seeded():
    def add_fixed_noise(x):
        torch.manual_seed(0)
        return x + torch.randn(x.shape).to(x.device)

    return Function(add_fixed_noise)


@pytest.mark.parametrize("build", [scheduled, counted_by_a_log, seeded])
def test_state_outside_a_module_moves_on_once_for_each_call(build, devices):
    model, reference = gm.parallelize(build(), (torch.ones(8, 3),), devices=devices, strategy="data"), build()
    for _ in range(3):
        assert_close(model(torch.ones(8, 3)), reference(torch.ones(8, 3)))


def into_tensor(self, x, cache):
    cache[:, 1] = cache[:, 0] + self.linear(x).detach()
    cache[:, 0] += 1
    return cache.sum(1)


def into_list(self, x, cache):
    cache.append(self.linear(x).detach())
    return torch.stack(cache).sum(0)


def into_dict(self, x, cache):
    cache["calls"] += 1
    cache["sum"] = cache["sum"] + self.linear(x).detach()
    return cache["sum"] * cache["calls"]


@pytest.mark.filterwarnings("ignore:.*nothing to split")
@pytest.mark.parametrize("way", ["single", "data", "table", "graph"])
@pytest.mark.parametrize(
    ("function", "empty"),
    [
        (into_tensor, lambda: torch.zeros(8, 2, 3)),
        (into_list, list),
        (into_dict, lambda: {"calls": 0, "sum": torch.zeros(8, 3)}),
    ],
    ids=["tensor", "list", "dict"],
)
def test_a_cache_that_the_caller_passes_in_is_updated(function, empty, way, devices):
    reference = Function(function, linear=nn.Linear(3, 3))
    model = copy.deepcopy(reference)
    if way == "graph":
        model = gm.Graph(inputs := [gm.Input(), gm.Input()], gm.apply(model, *inputs))
    else:
        model = (
            gm.DataParallelTable(model, devices)
            if way == "table"
            else gm.parallelize(model, devices=devices, strategy=way)
        )
    ours, theirs = empty(), empty()
    for _ in range(3):
        x = torch.randn(8, 3)
        assert_close((model(x, ours), ours), (reference(x, theirs), theirs))


@pytest.mark.parametrize(
    "update",
    [
        lambda keys, queries: torch._foreach_lerp_(keys, queries, 0.1),
        lambda keys, queries: [torch.lerp(k, q, 0.1, out=k) for k, q in zip(keys, queries, strict=True)],
        lambda keys, queries: [setattr(k, "data", k.lerp(q, 0.1)) for k, q in zip(keys, queries, strict=True)],
    ],
    ids=["foreach", "out", "data"],
)
def test_a_node_that_starts_to_run_whole_updates_weights_on_all_their_owners(update, devices):
    def momentum(self, x):
        if self.updating:
            with torch.no_grad():
                update(list(self.key.parameters()), list(self.query.parameters()))
        return self.query(x) + self.key(x)

    module = Function(momentum, query=between_linears(nn.Tanh()), key=between_linears(nn.Tanh()), updating=False)
    model, reference = parallel_pair(module, devices, torch.randn(8, 3))
    owners = [weight.device for weight in model.parameters()]
    module.updating = reference.updating = True
    assert_same_call(model, reference, torch.randn(8, 3))
    assert [weight.device for weight in model.parameters()] == owners and len(set(owners)) == len(set(devices))


@pytest.mark.parametrize("example", [False, True])
def test_a_node_that_checkpoints_only_in_training_keeps_its_weights_together(example, devices):
    def block(self, x):
        return checkpoint(lambda x: x + self.inner(x), x, use_reentrant=False) if self.training else self.inner(x)

    module = Function(block, inner=nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))).eval()
    model, reference = parallel_pair(module, devices, *[torch.randn(8, 3)] * example)
    assert_same_call(model.train(), reference.train(), torch.randn(8, 3))


def test_code_that_looks_at_dtypes_stays_split_under_autocast(workers):
    def masked(self, x):
        for _ in range(12):
            scores = self.linear(x)
            x = scores.masked_fill(x > 1, torch.finfo(scores.dtype).min).softmax(1) + x.float()
        return x

    devices = [workers(1)[0]] * 2
    model, reference = parallel_pair(Function(masked, linear=nn.Linear(3, 3).float()), devices)
    x = torch.rand(8, 3, device=devices[0]).float()
    for enabled in (True, False, True):
        with torch.autocast(x.device.type, torch.bfloat16, enabled=enabled):
            assert_close(model(x), reference.to(x.device)(x), 2e-2 if enabled else 1e-5)
        assert_wholly_split(model, 2)


@pytest.mark.parametrize("kind", ["dict of lists", "partial"])
def test_any_log_that_the_model_never_reads_leaves_it_split(kind, devices):
    module, log = between_linears(nn.Tanh()), {}

    def note(sizes, layer, inputs):
        sizes[str(inputs[0].device)] = [len(inputs[0])]

    hooks = {
        "dict of lists": lambda _, inputs: log.setdefault(str(inputs[0].device), []).append(len(inputs[0])),
        "partial": functools.partial(note, log),
    }
    module[1].register_forward_pre_hook(hooks[kind])
    gm.parallelize(module, devices=devices, strategy="data")(torch.randn(2 * len(devices), 3))
    assert log == {device: [2] * (devices.count(device) if kind == "dict of lists" else 1) for device in devices}
