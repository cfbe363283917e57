"""Random graphs, batches, dtypes and plans, and their check against plain PyTorch."""

import contextlib
import copy
import itertools
import os
import warnings

import torch
import torch.distributed as dist
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import graphmod as gm
from graphmod.planner.plan import WeightSlices
from graphmod.sharding.placements import Shard
from tests.support import (
    Function,
    assert_cannot_deadlock,
    assert_close,
    forward_backward,
    latest_placements,
    latest_regions,
    seated,
)

EXAMPLES = int(os.environ.get("GRAPHMOD_EXAMPLES", "0"))


def tally(self, x):
    self.total.add_(x.detach().sum((0, 1)))
    return x + self.total.clone() / 8


class Tally(Function):
    def __init__(self, width):
        super().__init__(tally, unused=nn.Identity())
        self.register_buffer("total", torch.zeros(width))


class Counting(nn.Module):
    """Its state is a Python number."""

    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * (1 + self.calls / 8)


OUTSIDE = {"mix": False}  # What a recipe's calls switch, behind the modules' backs.


def by_a_global(x):
    return x.flip(0 if OUTSIDE["mix"] else 2)


def by_the_environment(x):
    return x - x.mean(0 if os.environ.get("GRAPHMOD_MIX") else 1, keepdim=True)


def switch(mix):
    OUTSIDE["mix"], os.environ["GRAPHMOD_MIX"] = mix, "1" * mix


def attend(self, x):
    return self.attention(x, x, x)[0]


def residual(self, x):
    out = self.norm(self.linear(x).transpose(1, 2)).transpose(1, 2)
    out += x
    return out.relu_()


class Clipped(torch.autograd.Function):
    """Its backward is not linear."""

    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad / (1 + grad.abs()))


def gated(self, x):
    gate, up = self.up(x).chunk(2, -1)
    return x + self.down(gate.tanh() * up)


def side_by_side(branches, join):
    return nn.Sequential(gm.ConcatTable(*branches), join)


# Every value is [batch, width, width], so any axis can be taken for any other, and for the batch.
MODULES = {
    "linear": lambda width: nn.Linear(width, width),
    "convolution": lambda width: nn.Conv1d(width, width, 3, padding=1),
    "mlp": lambda width: nn.Sequential(nn.Linear(width, 5), nn.Tanh(), nn.Linear(5, width)),
    "flattened": lambda width: nn.Sequential(
        nn.Flatten(), nn.Linear(width**2, width**2), nn.Unflatten(1, (width, width))
    ),
    "identity": lambda width: nn.Identity(),
    "towers": lambda width: side_by_side([MODULES["mlp"](width) for _ in range(3)], gm.CAddTable()),
    "columns": lambda width: side_by_side([nn.Linear(width, 1) for _ in range(width)], gm.JoinTable(2)),
    "filters": lambda width: side_by_side([nn.Conv1d(width, each, 1) for each in (1, width - 1)], gm.JoinTable(1)),
    "tally": Tally,
    "gated": lambda width: Function(gated, up=nn.Linear(width, 10), down=nn.Linear(5, width)),
    "labelled": lambda width: gm.dimensions(nn.Linear(width, width, bias=False), "... k+, weight: n k+ -> ... n"),
    "clips its gradient": lambda width: gm.dimensions(Function(Clipped.apply), "... -> ..."),
    "hidden centring": lambda width: Function(lambda x: x - x.mean(0)),
    "mixes in training": lambda width: Function(
        lambda self, x: x.flip(0 if self.training else 1), unused=nn.Identity()
    ),
    "branch on the data": lambda width: Function(lambda x: x * 2 if x.abs().sum() > len(x) * 3.3 else x.roll(1, 2)),
    "branch on the size": lambda width: Function(lambda x: x / 2 if len(x) > 3 else x.mT),
    "counts its calls": lambda width: Counting(),
    "switched by a global": lambda width: Function(by_a_global),
    "switched by the environment": lambda width: Function(by_the_environment),
    "mixes at a large size": lambda width: Function(lambda x: x.roll(1, 0 if x.shape[0] > 10 else 1)),
    "doubles in place": lambda width: Function(lambda x: x.mul_(2)),
}
REAL_MODULES = {
    "batch norm": lambda width: nn.BatchNorm1d(width, eps=0.1),
    "layer norm": lambda width: nn.LayerNorm(width, eps=0.1),
    "relu in place": lambda width: nn.LeakyReLU(0.5, inplace=True),
    "lstm": lambda width: Function(lambda self, x: self.rnn(x)[0], rnn=nn.LSTM(width, width, batch_first=True)),
    "rnn along the batch": lambda width: Function(lambda self, x: self.rnn(x)[0], rnn=nn.GRU(width, width)),
    "attention": lambda width: Function(attend, attention=nn.MultiheadAttention(width, 1, batch_first=True)),
    "heads": lambda width: Function(attend, attention=nn.MultiheadAttention(width, width, batch_first=True)),
    "attention along the batch": lambda width: Function(attend, attention=nn.MultiheadAttention(width, 1)),
    "experts": lambda width: gm.MixtureOfExperts(
        nn.Linear(width, 4), [nn.Linear(width, width), nn.Tanh(), *[MODULES["mlp"](width) for _ in range(2)]]
    ),
    "residual": lambda width: Function(residual, linear=nn.Linear(width, width), norm=nn.BatchNorm1d(width, eps=0.1)),
}
# These run on nodes to declare the graph, and on tensors for the reference.
EXPRESSIONS = {
    "add": lambda a, b: a + b,
    "gate": lambda a, b: a.sigmoid() * b.tanh(),
    "multiply": lambda a, b: a * b.conj() / 4,
    "product": lambda a, b: a @ b / 4,
    "detach": lambda a, b: a + b.detach(),
    "join": lambda a, b: torch.cat([a[:, :1], b[:, 1:]], 1),
    "table": lambda a, b: gm.CSubTable()(gm.NarrowTable(1, 2)([a, b, a * 3])),
    "time-major": lambda a, b: (
        (a.transpose(0, 1).flatten(0, 1) * 2).unflatten(0, (a.shape[1], a.shape[0])).transpose(0, 1)
    ),
    "merged": lambda a, b: (a.flatten(0, 1) - b.flatten(0, 1).flip(1)).reshape(a.shape),
    "centre": lambda a, b: a - b.mean(0),
    "running sum": lambda a, b: a.cumsum(0) / 4,
    "similarities": lambda a, b: ((a.flatten(1) @ b.flatten(1).T) @ a.flatten(1)).reshape(a.shape) / 64,
    "over the batch size": lambda a, b: a / (b.shape[0] + 1),
    "batch-sized ones": lambda a, b: a + b.new_ones(b.shape[0], 1, 1),
    "loss": lambda a, b: a * F.l1_loss(a.abs(), -b.abs()) / 4,
}
LOSSES = {
    "none": None,
    "standard": lambda y, t: F.mse_loss(y[0].abs(), t),
    "classes": lambda y, t: F.cross_entropy(y[0].abs(), (t[:, 0] * 3).long() - 1, ignore_index=-1),
    "other": lambda y, t: (y[0].abs() - t).square().sum().sqrt(),
}


def stepping(kind, **options):
    return lambda weights, kept: kept.setdefault((kind, *options), kind(weights, **options)).step()


def clip(weights, kept):
    nn.utils.clip_grad_norm_(weights[::2], 0.1)


def penalize(weights, kept):
    sum(each.norm() + each.abs().square().sum() for each in weights).backward()


def trust(weights, kept):
    for each in weights:
        if each.grad is not None:
            each.data -= 0.1 * each.data.norm() / (each.grad.norm() + 1) * each.grad


def average(weights, kept):
    for each, earlier in zip(weights, kept.setdefault("average", copy.deepcopy(weights)), strict=True):
        each.data = earlier.data.lerp_(each.data * 0.9, 0.5).clone()


def flatten(weights, kept):
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(weights).roll(1) / 2, weights)


def forget(weights, kept):
    torch.optim.SGD(weights).zero_grad(set_to_none=False)


def hook(weights, kept):
    weights[-1].register_hook(lambda grad: None if grad is None else grad / (1 + grad.norm()))


# What a training loop does between calls, to the weights and with what it has `kept`.
HABITS = {
    "SGD": stepping(torch.optim.SGD, lr=1e-3, momentum=0.9, weight_decay=0.1),
    "AdamW": stepping(torch.optim.AdamW, eps=0.1),
    "foreach AdamW": stepping(torch.optim.AdamW, eps=0.1, foreach=True),
} | {each.__name__: each for each in (clip, penalize, trust, average, flatten, forget, hook)}


# A call is its rows, and whether it is in training, is a run, and has the switches on.


def any_calls():
    return st.lists(st.tuples(st.integers(1, 9), st.booleans(), st.booleans(), st.booleans()), min_size=1, max_size=3)


@st.composite
def repeated_calls(draw):
    """Only these are steady, and the switches then flip."""
    rows, training, mix = draw(st.integers(2, 9)), draw(st.booleans()), draw(st.booleans())
    return [(rows, training, False, each) for each in (mix, mix, not mix, not mix)]


@st.composite
def growing_calls(draw):
    """Only these reach a family of sizes."""
    first, training = draw(st.integers(4, 8)), draw(st.booleans())
    return [
        (rows, training, False, False) for rows in (first, first + 1, first + 2, first + 3, draw(st.integers(1, 20)))
    ]


@st.composite
def recipes(draw, counts, strategies, shardings=(None,)):
    """The strategy `"seats"` stands for a plan with random seats."""
    dtype = draw(st.sampled_from([torch.float64, torch.float64, torch.complex128, torch.float32]))
    kinds = [*MODULES, *EXPRESSIONS, "shared", *(() if dtype.is_complex else [*REAL_MODULES] * 2)]
    marks = st.sampled_from([None] * 6 + ["table", "pin", "recompute", "nested"])
    node = st.tuples(st.sampled_from(kinds), st.integers(0, 2), st.integers(0, 9), marks)
    count = draw(st.sampled_from(counts))
    crew = st.sets(st.integers(0, count - 1), min_size=1).map(sorted).map(tuple)
    alone = st.integers(0, count - 1).map(lambda worker: (worker,))
    seat = st.fixed_dictionaries(
        {
            "workers": draw(st.sampled_from([crew, alone])),
            "span": st.sampled_from([None, None, 0, 1]),
            "sharding": st.sampled_from(shardings),
        }
    )
    runs = draw(st.lists(st.tuples(seat, st.integers(1, 3)), min_size=1, max_size=5))
    return {
        "seats": [seat for seat, length in runs for _ in range(length)],
        "microbatches": draw(st.sampled_from([1, 1, 2, 3, 4])),
        "schedule": draw(st.sampled_from(["zero-bubble", "interleaved", "1f1b", "zero-bubble"])),
        "dtype": dtype,
        "width": draw(st.integers(2, 4)),
        "inputs": draw(st.lists(st.booleans(), min_size=1, max_size=3)),  # Whether each declares its shape.
        "nodes": draw(st.lists(node, min_size=1, max_size=7)),
        "devices": count,
        "strategy": draw(st.sampled_from(strategies)),
        "loss": draw(st.sampled_from(list(LOSSES))),
        "habits": draw(st.lists(st.sampled_from(list(HABITS)), max_size=3)),
        "calls": draw(st.one_of(any_calls(), any_calls(), repeated_calls(), repeated_calls(), growing_calls())),
        "shards": draw(st.sampled_from([None, 2])),
        # For one call after another: None, or else it is under `no_sync`, with this as `sharded`.
        "unsynced": draw(st.just([None]) | st.lists(st.sampled_from([None, True, False]), min_size=2, max_size=4)),
        "shares": draw(st.just(()) | st.tuples(*[st.sampled_from([0.1, 1.0, 1.5, 4.0])] * count)),
    }


@st.composite
def grouped_recipes(draw, counts, shardings=(None,), *, ranks=False):
    """Most seats are whole groups. Each weight is sliced along the next of the `slices`, where that is possible."""
    recipe = draw(recipes(counts, ["seats"], shardings))
    count = recipe["devices"]
    degree = draw(st.integers(2, count))
    groups = [tuple(range(first, first + degree)) for first in range(0, count - degree + 1, degree)]
    meshes = st.sampled_from([*groups, *[sum(groups, ())] * 3])
    seats = [
        seat | {"workers": draw(meshes) if draw(st.integers(0, 7)) else seat["workers"][:1]} for seat in recipe["seats"]
    ]
    if not ranks:
        recipe["microbatches"], seats = 1, [seat | {"span": None} for seat in seats]
    slices = st.lists(st.tuples(st.sampled_from([None, 0, 0, 1]), st.booleans()), min_size=1, max_size=4)
    parallelism = st.sampled_from(["tensor", "sequence", "tensor+sequence"])
    return recipe | {"seats": seats, "groups": (degree, draw(parallelism), draw(slices))}


def grouping(recipe, model):
    """The fields of the plan."""
    if "groups" not in recipe:
        return {}
    (degree, parallelism, choices), slices = recipe["groups"], []
    for (name, weight), (dim, dealt) in zip(model.named_parameters(), itertools.cycle(choices), strict=False):
        if dim is not None and dim < weight.ndim and (size := weight.shape[dim]) >= degree and dist.is_initialized():
            runs = tuple((index % degree, 1) for index in range(size)) if dealt else Shard.even(dim, size, degree).runs
            slices.append(WeightSlices(name, dim, runs))
    return {"degree": degree, "parallelism": parallelism, "slices": tuple(slices)}


@st.composite
def pipelines(draw, others):
    """Recipes whose steps follow their schedule, which few others do: every node can be cut into micro-batches."""
    recipe = draw(others)
    kinds = ["linear", "linear", "convolution", "mlp", "shared", "add", "product", "detach", "doubles in place"]
    kinds += [] if recipe["dtype"].is_complex else ["layer norm", "attention", "relu in place"]
    node = st.tuples(
        st.sampled_from(kinds), st.integers(0, 2), st.integers(0, 9), st.sampled_from([None] * 5 + ["recompute"])
    )
    rows = draw(st.integers(6, 13))
    return recipe | {
        "nodes": draw(st.lists(node, min_size=4, max_size=10)),
        "microbatches": draw(st.integers(2, 6)),
        "schedule": draw(st.sampled_from(["zero-bubble", "zero-bubble", "interleaved"])),
        "loss": draw(st.sampled_from(["standard", "classes"])),
        "calls": [(rows, True, False, False)] * 3,
    }


@st.composite
def branched(draw, others):
    """Recipes in which a run of nodes stands several times side by side, now and then with an odd one out."""
    recipe = draw(others)
    kinds = [
        "linear",
        "linear",
        "shared",
        "convolution",
        "mlp",
        "flattened",
        "add",
        "gate",
        "product",
        "join",
        "towers",
    ]
    kinds += [
        "columns",
        "filters",
        *(() if recipe["dtype"].is_complex else ("batch norm", "layer norm", "relu in place")),
    ]
    run = draw(
        st.lists(st.tuples(st.sampled_from(kinds), st.integers(0, 1), st.integers(0, 9)), min_size=1, max_size=4)
    )
    nodes, inputs = recipe["nodes"][: draw(st.integers(0, 2))], len(recipe["inputs"])
    starts = st.integers(0, inputs + len(nodes) - 1)
    for start in draw(st.lists(starts, min_size=2, max_size=4)):
        own = [start]
        for kind, back, other in run:
            mark, place = None, inputs + len(nodes)
            if draw(st.integers(0, 11)) == 5:
                kind, _, _, mark = draw(st.sampled_from(recipe["nodes"]))
            nodes.append((kind, place - 1 - own[max(0, len(own) - 1 - back)], own[other % len(own)], mark))
            own.append(place)
    ends = st.tuples(st.sampled_from(["add", "linear"]), st.integers(0, 2), st.integers(0, 20), st.none())
    return recipe | {
        "nodes": nodes + draw(st.lists(ends, max_size=3)),
        "seats": [seat for seat in recipe["seats"] for _ in range(8)],
        "frozen": draw(st.lists(st.integers(0, 30), max_size=3)),
    }


@st.composite
def replayed(draw, others):
    """Recipes that repeat their calls until those are replayed, and then go on."""
    recipe = draw(others)
    first, *later = recipe["calls"]
    return recipe | {"replay": True, "calls": [(*first[:2], False, first[3])] * 5 + later[:2] + [first]}


def make_modules(recipe):
    modules = []
    for kind, *_ in recipe["nodes"]:
        made = [module for module in modules if module is not None]
        make = (MODULES | REAL_MODULES).get(kind, MODULES["linear"])
        with warnings.catch_warnings(action="ignore"):  # Complex modules are called experimental.
            new = (
                None
                if kind in EXPRESSIONS
                else made[0]
                if kind == "shared" and made
                else make(recipe["width"]).to(recipe["dtype"])
            )
        modules.append(new)
    weights = list(nn.ModuleList(filter(None, modules)).parameters())
    for place in recipe.get("frozen", ()):
        if 0 < place < len(weights) - 1:
            weights[place].requires_grad_(False)
    return modules


def evaluate(recipe, modules, inputs, call):
    """The last value, and then every value that nothing reads."""
    values, read = list(inputs), set()
    for (kind, back, other, mark), module in zip(recipe["nodes"], modules, strict=True):
        first, second = max(0, len(values) - 1 - back), other % len(values)
        read.add(first)
        values.append(
            EXPRESSIONS[kind](values[first], values[second]) if module is None else call(module, values[first], mark)
        )
    return [values[-1], *[value for place, value in enumerate(values[:-1]) if place not in read]]


def declare(recipe, modules, devices):
    def call(module, node, mark):
        if mark == "nested":
            module = gm.Graph(inner := gm.Input(), inner >> module)
        result = node >> (gm.DataParallelTable(module, devices[::-1][:3]) if mark == "table" else module)
        return result.on(devices[-1]) if mark == "pin" else result.recompute(mark == "recompute")

    inputs = [
        gm.Input((recipe["width"],) * 2 if shaped else None, dtype=recipe["dtype"]) for shaped in recipe["inputs"]
    ]
    return gm.Graph(inputs, evaluate(recipe, modules, inputs, call))


def state(modules):
    unique = [module for module in dict.fromkeys(modules) if module is not None]
    return [([(each.detach(), each.grad) for each in module.parameters()], list(module.buffers())) for module in unique]


def same_state(model, modules, twins, tolerance):
    assert_close(state(modules), state(twins), tolerance)


def examples(number):
    return settings(
        max_examples=EXAMPLES or number,
        derandomize=not EXAMPLES,
        deadline=None,
        database=None,
        phases=[Phase.generate, Phase.shrink],
        suppress_health_check=list(HealthCheck),
    )


def hybrid(seat, shards):
    fits = shards and seat["sharding"] == "gathered" and len(seat["workers"]) % shards == 0
    return seat | {"shards": shards} if fits else seat


def check(recipe, devices, compare=same_state):
    """Returns whether the last call was split."""
    torch.manual_seed(0)
    switch(False)
    dtype, loss = recipe["dtype"], LOSSES[recipe["loss"]]
    modules = make_modules(recipe)
    twins = copy.deepcopy(modules)
    model, replay = declare(recipe, modules, devices), recipe.get("replay", False)
    if recipe["strategy"] == "seats":
        model = seated(
            model,
            devices,
            [hybrid(seat, recipe["shards"]) for seat in recipe["seats"]],
            recipe["microbatches"],
            changes={"shares": recipe["shares"], "schedule": recipe["schedule"]} | grouping(recipe, model),
            loss=loss,
            replay=replay,
        )
    elif recipe["strategy"]:
        options = {"schedule": recipe["schedule"]} if recipe["strategy"] == "pipeline" else {}
        model = gm.parallelize(
            model, devices=devices, strategy=recipe["strategy"], loss=loss, costs="estimate", replay=replay, **options
        )
    tolerance = 2e-3 if dtype is torch.float32 else 1e-9

    weights, kept = [list(nn.ModuleList(filter(None, each)).parameters()) for each in (modules, twins)], [{}, {}]

    def reference(*inputs):
        return evaluate(recipe, twins, inputs, lambda module, value, _: module(value.clone()))

    unsynced = itertools.cycle(recipe["unsynced"] if recipe["strategy"] else [None])
    with warnings.catch_warnings(), contextlib.ExitStack() as block:
        warnings.filterwarnings("ignore", ".*nothing to split")
        warnings.filterwarnings("error", "Replay has ended")
        for rows, training, as_run, mix in recipe["calls"]:
            switch(mix)
            if (sharded := next(unsynced)) is not None:
                block.enter_context(model.no_sync(sharded=sharded))
            inputs = [torch.randn(rows, recipe["width"], recipe["width"], dtype=dtype) for _ in recipe["inputs"]]
            for each in (model, *filter(None, twins)):
                each.train(training)
            if loss and recipe["strategy"]:
                target = torch.rand(inputs[0].shape, dtype=dtype.to_real())
                ours, theirs = ([each.clone().requires_grad_() for each in inputs] for _ in range(2))
                (expected := loss(reference(*theirs), target)).backward()
                assert_close(model.step(*ours, target=target), expected.detach(), tolerance)
                assert_close([each.grad for each in ours], [each.grad for each in theirs], tolerance)
            elif as_run:
                run, theirs = model.run(*inputs), [each.clone().requires_grad_() for each in inputs]
                grads = [torch.randn_like(each) for each in inputs[:1] * len(run.output)]
                torch.autograd.backward(expected := reference(*theirs), grads)
                wanted = tuple(torch.zeros_like(each) if each.grad is None else each.grad for each in theirs)
                assert_close((run.output, run.backward(grads)), (expected, wanted), tolerance)
            else:
                assert_close(forward_backward(model, inputs, {}), forward_backward(reference, inputs, {}), tolerance)
            block.close()
            if sharded is None:
                compare(model, modules, twins, tolerance)
            if latest_regions(model):
                assert_cannot_deadlock(model)
            for habit in recipe["habits"] if weights[0] else ():
                for pair in zip(weights, kept, strict=True):
                    HABITS[habit](*pair)
        compare(model, modules, twins, tolerance)
    return "split" if any(isinstance(each, int) for each in latest_placements(model).values()) else "not split"
