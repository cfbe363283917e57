"""Scheduled plans against plain PyTorch. Each test runs twice: on threads of one process, and on ranks."""

import copy
import dataclasses
import functools
import gc
import os
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import graphmod as gm
from benchmarks import workloads
from graphmod.runtime.loop import Loop
from tests import support
from tests.ranks.support import on_ranks
from tests.scheduled import assert_same_call, assert_same_state, assert_same_step, everyones, mlp, place
from tests.support import Function, assert_close, forward_backward, latest_placements, latest_regions
from tests.sweeps import some

pytestmark = pytest.mark.usefixtures("float64")
CHAIN = [(0,), (0,), (1,), (1,), (2,), (2,)]
ALL = (0, 1, 2)


def everywhere(count=3):
    """Make `body(place, case)` a test for both venues. `place(module, seats, ...)` gives a model and a twin."""

    def decorate(body):
        @pytest.mark.parametrize("venue", ["threads", "ranks"])
        def test(venue, workers, case):
            extra = () if case is None else (case,)
            if venue == "threads":
                body(functools.partial(place, workers(count)), *extra)
            else:
                on_ranks(count, lambda: body(functools.partial(place, "auto"), *extra))

        return pytest.mark.parametrize("case", getattr(body, "cases", [None]))(test)

    return decorate


def cases(*values):
    return lambda body: setattr(body, "cases", values) or body


@everywhere()
def test_uneven_micro_batches_and_changing_lengths(place):
    model, twin = place(mlp(), CHAIN, 3, loss=nn.MSELoss())
    for length in (7, 12, 3):
        assert_same_step(model, twin, torch.randn(8, length, 4), target=torch.randn(8, length, 4), weight=0.5)
        assert set(latest_placements(model).values()) == {3}
        assert_same_call(model, twin, torch.randn(8, length, 4))
    assert "worker 2, 3 rows" in model.code


@everywhere()
@cases(0, 1, 2, 5)
def test_batches_too_small_for_the_plan(place, rows):
    model, twin = place(mlp(), [(0, 1), (0, 1), ALL, (2,)], 4, loss=nn.MSELoss(reduction="sum"))
    assert_same_step(model, twin, torch.randn(rows, 4), target=torch.randn(rows, 4))
    assert_same_call(model, twin, torch.randn(rows, 4))


@everywhere()
def test_a_step_keeps_few_micro_batches_at_a_time(place):
    """One forward, one backward: the first of three stages never has more than three under way."""
    model, _ = place(mlp(), CHAIN, 8, loss=nn.MSELoss())
    events, run_pass = [], Loop._pass

    def noting(self, communicator, worker, during):
        run_pass(self, communicator, worker, during)
        events.append((worker, -1 if during.backward else 1))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Loop, "_pass", noting)
        model.step(torch.randn(16, 4), target=torch.randn(16, 4))
    events = everyones(events)
    held = [torch.tensor([change for worker, change in events if worker == each]).cumsum(0) for each in ALL]
    assert [int(each.max()) for each in held] == [3, 2, 1]


@everywhere()
@cases("mean", "weights", "none counts", "sum", "smoothed")
def test_cross_entropy_counts_the_targets_of_the_whole_batch(place, kind):
    options = {
        "weights": {"weight": torch.rand(4) + 0.5},
        "sum": {"reduction": "sum"},
        "smoothed": {"label_smoothing": 0.1},
    }
    model, twin = place(
        mlp(),
        [(0,), (0,), (1, 2), (1, 2), (1, 2), (1, 2), (1, 2)],
        3,
        loss=nn.CrossEntropyLoss(**options.get(kind, {})),
    )
    target = torch.tensor([-100, -100, -100, -100, 1, 3, 0, -100, 2, 2, 1])
    for _ in range(2):
        assert_same_step(
            model, twin, torch.randn(11, 4), target=target.clamp(max=-100) if kind == "none counts" else target
        )
    assert latest_placements(model)["loss"] == 6


@everywhere()
@cases((0,), (0, 1), ALL)
def test_batch_norm_sees_the_whole_batch(place, crew):
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 4), nn.BatchNorm1d(4))
    model, twin = place(net, [(2,), crew, crew, (1,), crew], 3, loss=nn.MSELoss())
    for training in (True, True, False):
        model.train(training), twin.train(training)
        assert_same_step(model, twin, torch.randn(10, 4), target=torch.randn(10, 4))
        assert latest_placements(model)["0"] == 3


@everywhere()
def test_batch_norm_can_be_left_to_its_micro_batch(place):
    model, twin = place(gm.per_shard_statistics(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))), [(0,), (1,)], 2)
    x = torch.randn(8, 4)
    assert_close(model(x), torch.cat([twin(half) for half in x.chunk(2)]))


@everywhere()
@cases(1, 2)
def test_a_value_that_crosses_devices_gets_no_gradient_on_some_steps(place, microbatches):
    x = gm.Input(4)
    trunk = (x >> nn.Linear(4, 4)).annotate(name="trunk")
    heads = [(trunk >> nn.Linear(4, 2)).annotate(name=name) for name in ("left", "right")]
    model, twin = place(gm.Graph(x, heads), {"trunk": (0,), "left": (1,), "right": (1, 2)}, microbatches)
    for head in (0, 1, 0):
        batch = torch.randn(6, 4)
        for each in (model, twin):
            each.zero_grad()
            each(batch)[head].square().sum().backward()
        assert_same_state(model, twin)


@everywhere()
@cases(1, 3)
def test_an_embedding_tied_across_stages_stays_one_weight(place, microbatches):
    net = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 4), nn.Linear(4, 7, bias=False))
    net[2].weight = net[0].weight
    model, twin = place(net, [(0,), (1,), (2,), (2,)], microbatches, loss=nn.CrossEntropyLoss())
    optimizers = [torch.optim.Adam(each.parameters(), 0.1) for each in (model, twin)]
    for _ in range(3):
        assert_same_step(model, twin, torch.randint(7, (6,)), target=torch.randint(7, (6,)))
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()
    assert net[2].weight is net[0].weight
    assert_close(gm.gather_state_dict(model), twin.state_dict())


@dataclasses.dataclass
class Extras:
    mask: torch.Tensor
    scale: float


class Box:
    def __init__(self, tensor):
        self.tensor = tensor


@everywhere()
@cases(1, 2)
def test_any_value_crosses_three_devices_unchanged(place, microbatches):
    def make(x):
        return {
            "x": x * 2,
            "extras": Extras(x > 0, 0.25),
            "at": torch.arange(4),
            "none": None,
            "rows": x.size(0),
            "z": (x * 1j).conj().T,
        }

    def use(given):
        assert given["none"] is None and given["at"].dtype == torch.int64 and given["extras"].mask.dtype == torch.bool
        x = given["x"].view(given["rows"], -1) * given["extras"].mask * given["extras"].scale
        return x + given["at"].to(x.device) + given["z"].T.imag, given | {"extras": vars(given["extras"])}

    net = nn.Sequential(Function(make), Function(lambda given: dict(given)), Function(use))
    assert_same_call(*place(net, [(0,), (1,), (2,)], microbatches), torch.randn(6, 4))


@pytest.mark.parametrize("view", [torch.conj, lambda z: z.conj().imag], ids=["conjugate", "negative"])
def test_no_stream_is_recorded_on_a_lazy_view(view, sim, monkeypatch):
    lazy = []
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda self, _: lazy.append(self.is_conj() or self.is_neg()))
    net = nn.Sequential(Function(lambda x: x * (2 + 1j)), Function(view), Function(lambda z: (z + 1).abs()))
    assert_same_call(*place(["sim:0", "sim:1", "sim:2"], net, [(0,), (1,), (2,)]), torch.randn(6, 4))
    assert lazy and not any(lazy)


@everywhere()
def test_an_object_that_is_no_table_carries_its_gradient(place):
    net = nn.Sequential(nn.Linear(4, 4), Function(Box), Function(lambda box: box.tensor.sin()), nn.Linear(4, 4))
    assert_same_call(*place(net, [(0,), (0,), (1,), (2,)], 2), torch.randn(6, 4))


@everywhere(4)
@cases(1, 2)
def test_two_replicas_of_a_model_that_spans_two_devices(place, microbatches):
    model, twin = place(mlp(layers=2), [(0, 1), (0, 1), (2, 3), (2, 3), (2, 3)], microbatches, loss=nn.MSELoss())
    assert_same_step(model, twin, torch.randn(8, 4), target=torch.randn(8, 4))
    assert len(latest_regions(model)) == 1  # Nothing is gathered between the halves.


@everywhere()
@cases(1, 2)
def test_a_graphs_own_weights_and_a_weight_of_the_loss(place, microbatches):
    x, weight = gm.Input(4), nn.Parameter(torch.randn(4, 4))
    graph = gm.Graph(x, torch.tanh(x @ weight) @ weight)
    loss = Function(lambda self, y, t: F.mse_loss(self.head(y), t), head=nn.Linear(4, 4))
    theirs = copy.deepcopy(loss)
    model, twin = place(graph, [(0, 1), (1,), (2,), (1, 2)], microbatches, loss=loss)
    batch, target = torch.randn(8, 4), torch.randn(8, 4)
    theirs(twin(batch), target).backward()
    model.step(batch, target=target)
    assert_same_state(model, twin)
    support.assert_same_state(loss, theirs)


@everywhere()
def test_a_penalty_on_the_weights_in_the_loss_reaches_every_replica(place):
    def penalised(net):
        return lambda y, t: F.mse_loss(y, t) + sum(each.square().sum().to(y.device) for each in net.parameters())

    net = mlp()
    model, twin = place(net, [ALL], loss=penalised(net))
    x, target = torch.randn(6, 4), torch.randn(6, 4)
    penalised(twin)(twin(x), target).backward()
    model.step(x, target=target)
    assert_same_state(model, twin)


@everywhere()
@cases(1, 2)
def test_one_module_with_buffers_on_two_seats(place, microbatches):
    norm = nn.BatchNorm1d(4)
    model, twin = place(
        nn.Sequential(norm, nn.Linear(4, 4), norm, nn.Tanh(), norm), [(0,), (1,), (1, 2), (0,), (2,)], microbatches
    )
    for _ in range(2):
        assert_same_call(model, twin, torch.randn(8, 4))


@everywhere()
@cases("dropout", "checkpointed")
def test_random_steps_repeat_for_a_seed_and_in_backward(place, kind):
    def make():
        inner = nn.Dropout(0.5)
        return (
            inner
            if kind == "dropout"
            else Function(lambda x: checkpoint(lambda y: inner(y) * y, x, use_reentrant=False))
        )

    for seats, microbatches in (
        ([(0,), (1,), (2,)], 1),
        ([{"workers": (0, 1), "span": 0}, {"workers": (2,), "span": 1}], 2),
    ):
        x = gm.Input(64)
        model, _ = place(gm.Graph(x, [x >> make(), x >> make(), x >> make()]), seats, microbatches)
        results = []
        for seed in (1, 1, None):
            seed and torch.manual_seed(seed)
            outputs = model(ones := torch.ones(4, 64, requires_grad=True))
            # Simulated devices share one generator, for which PyTorch's checkpoints would race.
            with torch.autograd.set_multithreading_enabled(kind == "dropout"):
                sum(outputs).sum().backward()
            assert_close(ones.grad, sum(outputs) * (1 if kind == "dropout" else 2))
            results.append(torch.cat(outputs).detach().cpu())
        assert torch.equal(results[0], results[1]) and not torch.equal(results[1], results[2])
        assert len(results[0].unique(dim=0)) == 12
        assert len({float(each) for each in everyones([torch.rand(())])}) == 1


@everywhere()
@cases(1, 2)
def test_a_span_is_recomputed_with_the_state_that_it_first_saw(place, microbatches):
    net = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Tanh())
    seats = [(0,), *[{"workers": (1,), "span": 0}] * 2, *[{"workers": (1, 2), "span": 1}] * 2]
    model, twin = place(net, seats, microbatches, loss=nn.MSELoss())
    for _ in range(2):
        assert_same_step(model, twin, torch.randn(8, 4), target=torch.randn(8, 4))
    assert "Runs again in backward" in model.code


@everywhere()
def test_a_branch_that_only_one_shard_takes_is_run_whole(place):
    def branch(x):
        return x.flip(0) if x.abs().max() > 50 else x * 2

    model, twin = place(
        nn.Sequential(nn.Linear(4, 4), Function(branch), nn.Linear(4, 4)), [(0, 1), (1, 2), ALL], 2, loss=nn.MSELoss()
    )
    for peak in (0, 1000, 0):
        (x := torch.randn(9, 4))[7] = peak
        assert_same_step(model, twin, x, target=torch.randn(9, 4))


@everywhere()
@cases("forward", "backward")
def test_an_error_names_its_node_everywhere_and_the_next_call_works(place, phase):
    net = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), nn.Sigmoid(), nn.Linear(4, 4))
    model, twin = place(net, [(0, 1), ALL, (2,), (0, 2)], 2, loss=nn.MSELoss())
    good, target = torch.randint(5, (12,)), torch.randn(12, 4)
    if phase == "forward":
        with pytest.raises(IndexError) as caught:
            model.step(good.index_fill(0, torch.tensor(11), 9), target=target)
        assert "node '0'" in "".join(caught.value.__notes__)
    else:
        hook = net[2].register_full_backward_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model.step(good, target=target)
        hook.remove()
        model.zero_grad()
    assert all(each.grad is None for each in model.parameters())
    assert_same_step(model, twin, good, target=target)


@everywhere()
@cases(1, 2)
def test_two_calls_one_backward_and_gradients_on_request(place, microbatches):
    model, twin = place(mlp(), [(0, 1), (0, 1), (2,)], microbatches)
    first, second = torch.randn(6, 4, requires_grad=True), torch.randn(4, 4)
    found = []
    for each in (model, twin):
        loss = (each(first).cpu() @ each(second).cpu().T).square().sum()
        found.append(torch.autograd.grad(loss, first, retain_graph=True))
        assert all(weight.grad is None for weight in each.parameters())
        loss.backward()
    assert_close(*found)
    assert_same_state(model, twin)


@everywhere()
def test_a_run_shows_every_node_for_the_whole_batch(place):
    x = gm.Input(4, name="x")
    a = (x >> nn.Linear(4, 4)).annotate(name="a")
    b = (a - a.mean(0)).annotate(name="b")
    model, twin = place(gm.Graph(x, [(b >> nn.Linear(4, 4)) + x, x]), [(0, 1), (2,), (1, 2)], 2)
    batch, grads = torch.randn(7, 4), [torch.randn(7, 4), torch.randn(7, 4)]
    ours, theirs = model.run(batch), twin.run(batch)
    assert_close(ours.backward(grads), theirs.backward(grads))
    for name in "xab":
        assert_close((ours.value(name), ours.grad(name)), (theirs.value(name), theirs.grad(name)))
    assert [len(piece) for piece in ours.grad_shards("a")] == [2, 2, 2, 1]


@everywhere()
def test_frozen_layers_accumulation_and_clipping(place):
    net = mlp()
    model, twin = place(net, [(0, 1), (0, 1), (2,), (2,), ALL], 2, loss=nn.MSELoss())
    for frozen in (True, False):
        for each in (net, twin):
            each[0].requires_grad_(not frozen), each[2].requires_grad_(not frozen)
        assert_same_step(model, twin, torch.randn(7, 4), target=torch.randn(7, 4))
        assert_close(model.clip_grad_norm_(0.01), nn.utils.clip_grad_norm_(twin.parameters(), 0.01))
        assert_same_state(model, twin)


@everywhere()
def test_under_no_grad_nothing_is_differentiated(place):
    model, twin = place(mlp(), [(0, 1), (2,)], 2, loss=nn.MSELoss())
    x, target = torch.randn(7, 4), torch.randn(7, 4)
    for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        with mode():
            assert_close(model.step(x, target=target), F.mse_loss(twin(x), target).detach())
            assert_close(output := model(x), twin(x))
        assert output.requires_grad == (mode is torch.enable_grad)


@everywhere()
def test_a_sparse_embedding_keeps_its_sparse_gradient(place):
    model, twin = place(
        nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Linear(4, 4)), [(0, 1), (2,)], 2, loss=nn.MSELoss()
    )
    x, target = torch.randint(9, (8,)), torch.randn(8, 4)
    if dist.is_initialized() or model.plan.devices[0].startswith(("cpu", "cuda")):
        model.step(x, target=target), F.mse_loss(twin(x), target).backward()
        if (grad := model.module[0].weight.grad) is not None:
            assert grad.is_sparse
            assert_close(grad.to_dense(), twin[0].weight.grad.to_dense())


@everywhere()
def test_a_hook_that_closes_a_container_after_planning(place):
    net = nn.Sequential(mlp(), nn.Linear(4, 4))
    model, twin = place(net, [*CHAIN, (0, 1)], 2)
    for each in (net, twin):
        each[0].register_forward_hook(lambda module, inputs, output: output * 2)
    assert_same_call(model, twin, torch.randn(6, 4))


@everywhere()
def test_a_call_leaves_nothing_for_the_garbage_collector(place):
    seats = [{"workers": (0,), "span": 0}, {"workers": (1, 2), "span": 1}]
    for microbatches in (1, 2):
        model, _ = place(mlp(), seats, microbatches, loss=nn.MSELoss())
        model.step(torch.randn(8, 4, requires_grad=True), target=torch.randn(8, 4))
        model(torch.randn(8, 4, requires_grad=True))
        gc.collect(), gc.disable()
        try:
            for call in (lambda x: model.step(x, target=x.detach()), model, lambda x: model(x).sum().backward()):  # noqa: B023
                gone = weakref.ref(x := torch.randn(8, 4, requires_grad=True))
                call(x)
                del x
                assert gone() is None
        finally:
            gc.enable()


@everywhere()
def test_verify_compares_with_one_device_and_leaves_no_trace(place):
    net = nn.Sequential(mlp(), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 4)).float()
    model, twin = place(net, [(0,), (0, 1), (2,)], 2, loss=nn.MSELoss())
    x, target = torch.randn(6, 4).float(), torch.randn(6, 4).float()
    assert gm.verify(model, x, target=target).ok
    assert_same_state(model, twin, 0)
    lie = nn.Sequential(nn.Linear(4, 4), gm.rowwise(Function(lambda x: x.softmax(0))))
    assert gm.verify(place(lie, [(0,), (1, 2)])[0], x.double()).node == "1"


@everywhere()
@cases("whole", "split", "span")
def test_each_workers_share_is_compiled(place, kind):
    graphs = []

    def backend(graph, inputs):
        graphs.append(sum(node.target is F.linear for node in graph.graph.nodes))
        return graph

    def block(self, x):
        return self.layer(x.mul_(2)).sin()

    x = gm.Input(4)
    first = x >> nn.Linear(4, 4) >> nn.ReLU(inplace=True)
    last = (first >> Function(block, layer=nn.Linear(4, 4))) + first >> nn.BatchNorm1d(4) >> nn.Linear(4, 4)
    seats = {"whole": [(0,)] * 4 + [(1,)] * 3, "split": [(0, 1)], "span": [{"workers": (1, 2), "span": 0}]}[kind]
    torch.compiler.reset()
    model, twin = place(gm.Graph(x, last), seats, loss=nn.MSELoss(), compile={"backend": backend})
    for _ in range(3):
        assert_same_step(model, twin, torch.randn(8, 4), target=torch.randn(8, 4))
    split = [3, 3] if dist.is_initialized() else [1, 1, 2, 2]  # Threads end a graph at an exact BatchNorm.
    assert sorted(everyones(graphs)) == ([1, 2] if kind == "whole" else split)


@everywhere()
@cases(1, 4)
def test_a_table_splits_along_its_own_dim_in_a_pipeline(place, rows):
    x = gm.Input((6, 4))
    table = gm.DataParallelTable(mlp(layers=2), "auto", dim=1)
    model, twin = place(gm.Graph(x, x >> nn.Linear(4, 4) >> table >> nn.Linear(4, 4)), [(0,), *[ALL] * 4, (2,)], 2)
    plain = nn.Sequential(*[getattr(each, "module", each) for each in twin.children()])
    assert_close(forward_backward(model, [batch := torch.randn(rows, 6, 4)], {}), forward_backward(plain, [batch], {}))
    assert_same_state(model, twin)
    assert sum(shards == 3 for shards in latest_placements(model).values()) == 4


@everywhere()
def test_without_gradients_no_stage_runs_far_ahead(place):
    model, twin = place(mlp(), [(0, 1), (0, 1), (2,), (2,), (0,), (1, 2)], 7)
    run_pass, moments = Loop._pass, []

    def noting(self, communicator, worker, during):
        run_pass(self, communicator, worker, during)
        moments.append((time.time(), during.stage, during.microbatch))
        time.sleep(0.01 * (during.stage == 1))

    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(Loop, "_pass", noting)
        assert_close(model(x := torch.randn(14, 4)), twin(x))
    order = [(segment, microbatch) for _, segment, microbatch in sorted(everyones(moments))]
    assert order.index((0, 6)) > order.index((1, 1))


@everywhere(2)
@cases(*some(["gpt", "imported", "pipeline"]))
def test_a_settled_stage_is_one_graph_with_its_loss(place, kind):
    graphs = []
    net, size = workloads.GPT(12, 2, 2, words=11, dropout=0.0), (4, 3)
    twin = copy.deepcopy(net)
    graph = net if kind == "gpt" else gm.from_module(net, (torch.randint(11, size),))
    options = {"backend": lambda graph, inputs: graphs.append(graph) or graph, "fullgraph": True}
    torch.compiler.reset()
    meshes, microbatches = ([(0,)] * 12 + [(1,)] * 50, 2) if kind == "pipeline" else ([(0, 1)], 1)
    model, _ = place(graph, meshes, microbatches, loss=workloads.token_loss, compile=options)
    for _ in range(3):
        assert_same_step(model, twin, torch.randint(11, size), target=torch.randint(11, size))
    with_loss = [any(node.target is F.cross_entropy for node in each.graph.nodes) for each in graphs]
    assert sorted(everyones(with_loss)) == [kind != "pipeline", True]


@everywhere(2)
@cases([(0, 1)], [(0,), (1,)])
def test_compiled_code_obeys_a_switch_in_the_environment(place, meshes):
    graphs = []
    mixer = Function(lambda x: x.flip(0) if os.environ.get("MIX_ROWS") else x.flip(1))
    options = {"backend": lambda graph, inputs: graphs.append(graph) or graph}
    torch.compiler.reset()
    model, twin = place(nn.Sequential(nn.Linear(4, 4), mixer, nn.Linear(4, 4)), meshes, compile=options)
    with pytest.MonkeyPatch.context() as patch:
        for mix in ("", "", "", "1", "1", "", "1"):
            patch.setenv("MIX_ROWS", mix)
            assert_same_call(model, twin, torch.randn(6, 4))
    assert everyones([len(graphs)])[0] > 0


def test_compiled_batch_norms_make_their_collectives_in_one_order_on_all_ranks():
    """Each takes a result of the one before it, which leaves a compiler no choice."""

    def run():
        chained = []

        def compiler(graph, inputs):
            calls = [node for node in graph.graph.nodes if "graphmod" in str(node.target)]
            after = [node.args[3 if len(chained) == 0 else 6] for node in calls]
            chained.append([each and each.args[0] for each in after] == [None, *calls[:-1]] and len(calls))
            return make_boxed_func(graph.forward)

        x = gm.Input(4)
        graph = gm.Graph(x, (x >> nn.Linear(4, 4) >> nn.BatchNorm1d(4)) * (x.sin() >> nn.BatchNorm1d(4)))
        torch.compiler.reset()
        options = {"backend": aot_autograd(fw_compiler=compiler), "fullgraph": True}
        model, twin = place("auto", graph, [(0, 1)], loss=nn.MSELoss(), compile=options)
        for _ in range(2):
            assert_same_step(model, twin, torch.randn(7, 4), target=torch.randn(7, 4))
        return chained

    assert on_ranks(2, run) == [[2, 2]] * 2


class Clamped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-0.01, 0.01)


@everywhere()
def test_a_backward_that_is_not_linear_gets_the_gradient_of_a_mean_with_ignored_targets(place):
    net = nn.Sequential(nn.Linear(4, 6), gm.rowwise(Function(lambda x: Clamped.apply(x))), nn.Linear(6, 3))
    model, twin = place(net, [(0,), (0,), (1, 2)], 2, loss=nn.CrossEntropyLoss())
    assert_same_step(model, twin, torch.randn(8, 4), target=torch.tensor([0, 1, -100, -100, 2, -100, -100, 1]))
    assert min(latest_placements(model).values()) > 1
