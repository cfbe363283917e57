"""The ways in which multi-device training has failed its users, each against plain PyTorch on one device."""

import copy
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

import graphmod as gm
from tests.support import (
    Function,
    assert_close,
    assert_ran_whole,
    assert_same_call,
    assert_same_state,
    assert_wholly_split,
    forward_backward,
    gradients,
    latest_placements,
    parallel_pair,
)

pytestmark = pytest.mark.usefixtures("float64")


def mlp():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))


# Complex values


def test_complex_inputs_weights_and_conjugated_views_keep_their_dtype(devices):
    x = gm.Input(3, dtype=torch.complex128)
    hidden = (x.conj() >> nn.Linear(3, 2, dtype=torch.complex128)).conj().annotate("hidden")
    graph = gm.Graph(x, hidden * hidden.abs())
    layer = copy.deepcopy(graph.linear)
    model = gm.parallelize(graph, devices=devices, strategy="data")
    z = torch.randn(5, 3, dtype=torch.complex128)
    reference = Function(lambda self, x: (h := self.linear(x.conj()).conj()) * h.abs(), linear=layer)
    assert_same_call(model, reference, z)
    assert_wholly_split(model, len(devices))
    assert_close(model(z.conj()), reference(z.conj()))
    assert_close(model.run(z).value("hidden"), layer(z.conj()).conj())
    assert torch.autograd.gradcheck(model, z.requires_grad_(), nondet_tol=1e-12)


def test_an_stft_network_is_split(devices):
    def filter_in_frequency(self, wave):
        spectrum = torch.stft(wave, 8, 2, window=self.window, return_complex=True)
        return spectrum, torch.istft(spectrum * self.gain, 8, 2, window=self.window)

    gain = nn.Parameter(torch.randn(5, 1, dtype=torch.complex128))
    model, reference = parallel_pair(Function(filter_in_frequency, window=torch.hann_window(8), gain=gain), devices)
    assert_same_call(model, reference, torch.randn(5, 32))
    assert_wholly_split(model, len(devices))


# RNNs


class Recurrent(nn.Module):
    def __init__(self, flatten):
        super().__init__()
        self.flatten, self.lstm = flatten, nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        if self.flatten:
            self.lstm.flatten_parameters()
        return self.lstm(x)


@pytest.mark.parametrize("flatten", [False, True])
def test_an_lstm_works_through_train_no_grad_and_train_again(flatten, devices):
    model, reference = parallel_pair(Recurrent(flatten), devices)
    with warnings.catch_warnings(action="error"):
        for _ in range(2):
            assert_same_call(model, reference, x := torch.randn(6, 5, 3))
            assert_wholly_split(model, len(devices))
            for each in (model, reference):
                torch.optim.SGD(each.parameters(), 0.1).step()
            for mode in (torch.no_grad, torch.inference_mode):
                with mode():
                    assert_close(model(x), reference(x))
    assert len({weight.device for weight in model.parameters()}) == 1


def test_a_time_major_input_is_split_along_its_second_axis(devices):
    x = gm.Input(name="x")
    graph = gm.Graph(x, (x >> nn.Linear(3, 3) >> nn.LSTM(3, 2))[0] >> nn.Linear(2, 2))
    reference = copy.deepcopy(graph)
    model = gm.parallelize(graph, devices=devices, strategy="data")
    run = model.run(x := torch.randn(7, len(devices), 3))
    run.backward(torch.ones_like(run.output))
    reference.linear_1(reference.lstm(reference.linear(x))[0]).sum().backward()
    assert_same_state(model, reference)
    assert [tuple(piece.shape) for piece in run.grad_shards("x")] == [(7, 1, 3)] * len(devices)


def pack_run_unpack(self, x, lengths):
    packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    return pad_packed_sequence(self.lstm(packed)[0], batch_first=True)


@pytest.mark.parametrize("as_nodes", [False, True])
def test_packed_sequences_are_padded_to_the_longest_and_lengths_stay_on_the_cpu(as_nodes, devices):
    reference = Function(pack_run_unpack, lstm=nn.LSTM(3, 2, batch_first=True))
    module = copy.deepcopy(reference)
    if as_nodes:
        x, lengths = gm.Input((None, 3)), gm.Input((), dtype=torch.int64)
        packed = gm.apply(pack_padded_sequence, x, lengths, batch_first=True, enforce_sorted=False)
        module = gm.Graph([x, lengths], gm.apply(pad_packed_sequence, (packed >> module.lstm)[0], batch_first=True))
    model = gm.parallelize(module, devices=devices, strategy="data")
    x, lengths = torch.randn(4, 6, 3), torch.tensor([5, 4, 2, 1])
    assert_same_call(model, reference, x, lengths)
    output, returned = model(x, lengths)
    assert output.shape == (4, 5, 2) and returned.device.type == "cpu"


# Where inputs and outputs are


@pytest.mark.parametrize("strategy", ["single", "data"])
def test_inputs_and_labels_may_be_anywhere(strategy, devices):
    reference = mlp()
    model = gm.parallelize(copy.deepcopy(reference), devices=devices, strategy=strategy, loss=nn.CrossEntropyLoss())
    for where in ("cpu", devices[-1]):
        x, target = torch.randn(6, 3), torch.randint(2, (6,))
        moved = x.to(where, copy=True).requires_grad_()
        loss, output = model.step(moved, target=target.to(where), return_output=True)
        (expected := F.cross_entropy(reference(x.requires_grad_()), target)).backward()
        assert_close((loss, output, moved.grad), (expected, reference(x), x.grad))
        assert_same_state(model, reference)
        assert (str(output.device), str(moved.grad.device)) == (devices[0], where)


# Silently changed mathematics


@pytest.mark.parametrize("mix", [lambda z: z @ z.T @ z, lambda z: z - z.mean(0)], ids=["similarities", "centring"])
@pytest.mark.parametrize("hidden", [False, True])
def test_a_node_that_mixes_rows_leaves_its_neighbours_split(mix, hidden, devices):
    x = gm.Input(3)
    z = (x >> nn.Linear(3, 8)).annotate("encoder")
    graph = gm.Graph(x, ((z >> Function(mix) if hidden else mix(z)) >> nn.Linear(8, 2)).annotate("head"))
    reference = Function(
        lambda self, x: self.head(mix(self.encoder(x))), **copy.deepcopy({"encoder": graph.encoder, "head": graph.head})
    )
    model = gm.parallelize(graph, (torch.randn(8, 3),), devices=devices, strategy="data")
    assert_same_call(model, reference, torch.randn(8, 3))
    planned = {node.name: node for node in model.plan.nodes}
    assert planned["encoder"].placement == planned["head"].placement == "split"
    assert any(node.placement == "whole" and "rows" in node.reason for node in planned.values())
    assert latest_placements(model)["encoder"] == latest_placements(model)["head"] == len(devices)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Dropout(0.5),
        lambda: Function(lambda x: x * torch.rand_like(x) + torch.randn(len(x), 1, device=x.device)),
        lambda: gm.rowwise(Function(lambda x: F.dropout(x))),
    ],
    ids=["dropout", "noise", "declared"],
)
def test_random_masks_differ_between_shards_and_repeat_for_one_seed(make, devices):
    model, _ = parallel_pair(nn.Sequential(nn.Linear(64, 64), make()), devices)

    def two_calls():
        torch.manual_seed(5)
        model.zero_grad()
        outputs = [model(torch.ones(len(devices), 64)) for _ in range(2)]
        sum(outputs).sum().backward()
        return [*[output.detach().cpu() for output in outputs], model.module[0].weight.grad.cpu()]

    first = two_calls()
    assert len(torch.cat(first[:2]).unique(dim=0)) == 2 * len(devices)
    for _ in range(5):
        assert all(map(torch.equal, first, two_calls()))
    assert_wholly_split(model, len(devices))


def test_a_model_without_randomness_draws_no_random_number(devices):
    model, _ = parallel_pair(nn.Sequential(mlp(), nn.BatchNorm1d(2)), devices)
    x, state = torch.randn(8, 3), torch.get_rng_state()
    model(x).sum().backward()
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "in_place",
    [
        nn.ReLU(inplace=True),
        torch.relu_,
        Function(lambda x: x.clamp_(min=0)),
        nn.Sequential(nn.Flatten(), nn.ReLU(True)),
    ],
    ids=["module", "function", "user's module", "through a view"],
)
@pytest.mark.parametrize("strategy", [None, "single", "data"])
def test_an_in_place_node_does_not_change_what_others_read(in_place, strategy, devices):
    x = gm.Input(3)
    hidden = x >> nn.Linear(3, 3)
    graph = gm.Graph(x, [hidden.sin(), hidden >> in_place, hidden * 2, x >> in_place])
    reference = Function(
        lambda self, x: [(h := self.linear(x)).sin(), h.relu(), h * 2, x.relu()], linear=copy.deepcopy(graph.linear)
    )
    model = gm.parallelize(graph, devices=devices, strategy=strategy) if strategy else graph
    for _ in range(2):
        assert_same_call(model, reference, torch.randn(8, 3))
    with torch.inference_mode():
        assert_close(model(x := torch.randn(8, 3)), reference(x))


# Splitting the batch


@pytest.mark.parametrize("rows", [0, 1, 3, 5, 9])
def test_no_row_is_dropped_from_a_small_batch(rows, workers):
    module = Function(lambda self, x, scale=1: self.net(x) * scale, net=mlp())
    model, reference = parallel_pair(module, workers(4))
    assert_same_call(model, reference, torch.randn(rows, 3), scale=2)
    if rows > 1:
        assert_wholly_split(model, min(rows, 4))


@pytest.mark.parametrize("declared", [False, True])
def test_a_square_mask_and_a_position_table_are_sent_whole(declared, workers):
    x, mask = gm.Input((4, 4) if declared else None, name="x"), gm.Input(name="mask")
    placed = gm.apply(lambda x: x + torch.arange(x.shape[1], device=x.device)[:, None], x)
    graph = gm.Graph([x, mask], (placed * mask.exp()) @ mask)
    model = gm.parallelize(graph, devices=workers(4), strategy="data")
    reference = Function(lambda x, mask: ((x + torch.arange(4)[:, None]) * mask.exp()) @ mask)
    assert_same_call(model, reference, *(inputs := (torch.randn(4, 4, 4), torch.randn(4, 4))))
    assert_wholly_split(model, 4)
    run = model.run(*inputs)
    run.backward(torch.ones(4, 4, 4))
    assert [len(run.grad_shards(name)) for name in ("x", "mask")] == [4, 1]


def test_an_input_without_a_batch_axis_is_never_split(workers):
    x, table = gm.Input(3, name="x"), gm.Input((8, 3), batch_dim=None, name="table")
    model = gm.parallelize(gm.Graph([x, table], (x @ table.T, x * table)), devices=workers(4), strategy="data")
    assert_same_call(model, Function(lambda x, t: (x @ t.T, x * t)), torch.randn(8, 3), torch.randn(8, 3))
    assert latest_placements(model)["matmul"] == 4 and latest_placements(model)["mul"] != 4


def test_sequence_lengths_may_change_at_every_step(devices):
    model, reference = parallel_pair(Recurrent(False), devices, torch.randn(8, 7, 3))
    for steps in (7, 12, 3):
        assert_same_call(model, reference, torch.randn(8, steps, 3))
        assert_wholly_split(model, len(devices))


@pytest.mark.parametrize("layer", [nn.Conv2d(3, 2, 1, dtype=torch.float64), nn.Tanh()], ids=["convolution", "tanh"])
def test_a_list_of_images_is_never_cut_along_channels(layer, devices):
    images = gm.Input(name="images")
    model, _ = parallel_pair(gm.Graph(images, images >> gm.MapTable(copy.deepcopy(layer))), devices)
    batch = [torch.randn(3, size, size + 1) for size in (3, 4, 5, 6)]
    run = model.run(batch)
    assert_close(run.output, [layer(image) for image in batch])
    run.backward([torch.ones_like(each) for each in run.output])
    assert len(run.grad_shards("images")) == 1


def test_rows_left_after_filtering_are_still_right(devices):
    model, reference = parallel_pair(
        nn.Sequential(mlp(), Function(lambda x: x[x[:, 0] > x[:, 0].median()]), nn.Linear(2, 2)), devices
    )
    for rows in (8, 9, 2):
        assert_same_call(model, reference, torch.randn(rows, 3))


# Gradients and shared weights


def test_a_gradient_penalty_passes_through_replicas(devices):
    model, reference = parallel_pair(nn.Sequential(mlp(), nn.BatchNorm1d(2), nn.Softplus()), devices)
    x = torch.randn(5, 3, requires_grad=True)
    for each in (model, reference):
        (slope,) = torch.autograd.grad(each(x).sum(), x, create_graph=True)
        slope.square().sum().backward()
    assert_same_state(model, reference)
    assert torch.autograd.gradgradcheck(model, x, nondet_tol=1e-10)
    assert_wholly_split(model, len(devices))


def test_an_idle_head_keeps_no_gradient(devices):
    x = gm.Input(3)
    trunk = x >> nn.Linear(3, 3)
    model, reference = parallel_pair(gm.Graph(x, [trunk >> nn.Linear(3, 2), trunk >> nn.Linear(3, 2)]), devices)
    for head in (0, 1, 0):
        batch = torch.randn(6, 3)
        for each in (model, reference):
            each.zero_grad()
        model(batch)[head].sum().backward()
        reference.get_submodule(f"linear_{head + 1}")(reference.linear(batch)).sum().backward()
        assert_same_state(model, reference)
        assert model.get_submodule(f"linear_{2 - head}").weight.grad is None


def test_a_value_may_cross_devices_and_get_no_gradient_on_some_steps(devices):
    def sometimes(a, b):
        return a + b if a.sum() > 0 else a * 2

    x = gm.Input(3)
    graph = gm.Graph(x, gm.apply(sometimes, x, (x >> nn.Linear(3, 3)).on(devices[-1])).on(devices[0]))
    reference = Function(lambda self, x: sometimes(x, self.linear(x)), linear=copy.deepcopy(graph.linear))
    for sign in (-1, 1, -1):
        for each in (graph, reference):
            each.zero_grad()
        assert_same_call(graph, reference, sign * torch.rand(4, 3))
        assert (graph.linear.weight.grad is None) == (sign < 0)
    assert str(graph.linear.weight.device) == devices[-1]


@pytest.mark.parametrize("placement", ["data", "pinned"])
def test_a_tied_embedding_stays_one_parameter(placement, devices):
    words, head = nn.Embedding(7, 3), nn.Linear(3, 7)
    head.weight = words.weight
    reference = copy.deepcopy(nn.Sequential(words, nn.Tanh(), head))
    x = gm.Input((), dtype=torch.int64)
    first = (x >> words).annotate("0")
    last = (first.tanh() >> head).annotate("2")
    if placement == "pinned":
        first.on(devices[0]), last.on(devices[-1])
    model = gm.parallelize(gm.Graph(x, last), devices=devices, strategy="data")
    optimizers = [torch.optim.Adam(each.parameters(), 0.1) for each in (model, reference)]
    for _ in range(3):
        assert_same_call(model, reference, torch.randint(7, (8,)))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert head.weight is words.weight and len(list(model.parameters())) == 2


def test_gradients_accumulate_and_layers_freeze_and_thaw(devices):
    model, reference = parallel_pair(mlp(), devices)
    for frozen in (True, True, False, False):
        for each in (model.module, reference):
            each[0].requires_grad_(not frozen)
        assert_same_call(model, reference, torch.randn(6, 3))
        assert (model.module[0].weight.grad is None) == frozen


def test_two_forward_passes_can_share_one_backward(devices):
    model, reference = parallel_pair(nn.Sequential(mlp(), nn.BatchNorm1d(2)), devices)
    a, b = torch.randn(6, 3), torch.randn(6, 3)
    for each in (model, reference):
        (each(a) * each(b)).sum().backward()
    assert_same_state(model, reference)


# Values and state


@pytest.mark.parametrize("strategy", ["pins", "data"])
def test_values_of_every_kind_cross_three_devices_unchanged(strategy, workers):
    node = x = gm.Input()
    for device in workers(3):
        node = node >> Function(list)
        if strategy == "pins":
            node.on(device)
    model = gm.parallelize(gm.Graph(x, node), devices=workers(3), strategy="data")
    values = [torch.randn(6, 2), 1.5, torch.rand(6, 2) > 0.5, torch.arange(6), None, 3]
    output = model(values)
    assert_close(output, values, 0)
    assert [type(each) for each in output] == [type(each) for each in values]


def test_every_kind_of_weight_edit_reaches_the_replicas(devices):
    model, reference = parallel_pair(mlp(), devices)
    other = mlp().state_dict()

    def by_hand(module):
        with torch.no_grad():
            module[0].weight.mul_(2)

    def replace(module):
        module[2].bias = nn.Parameter(torch.ones(2, device=module[2].bias.device))

    edits = [
        by_hand,
        lambda module: module[0].bias.data.add_(1),
        lambda module: module.load_state_dict(other),
        lambda module: torch.optim.Adam(module.parameters(), 0.1, fused=True).step(),
        replace,
        lambda module: module.__setitem__(1, nn.Sigmoid()),
    ]
    for edit in edits:
        assert_same_call(model, reference, torch.randn(6, 3))
        edit(model.module), edit(reference)
        with torch.no_grad():
            assert_close(model(x := torch.randn(6, 3)), reference(x))


def test_the_callers_modes_reach_every_replica_and_none_leaks(devices):
    seen = []
    kind = torch.device(devices[0]).type

    def report(self, x):
        seen.append(
            (self.training, torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled(kind))
        )
        return self.linear(x)

    model, _ = parallel_pair(Function(report, linear=nn.Linear(3, 3).float()), devices)

    def modes():
        seen.clear()
        model(torch.randn(8, 3).float())
        assert len(seen) == len(devices)
        return set(seen)

    with torch.no_grad():
        assert modes() == {(True, False, False, False)}
    with torch.inference_mode():
        assert modes() == {(True, False, True, False)}
    with torch.autocast(kind, torch.bfloat16):
        assert modes() == {(True, True, False, True)}
    model.eval()
    assert modes() == {(False, True, False, False)}
    model.train()
    assert modes() == {(True, True, False, False)}


@pytest.mark.parametrize("strategy", ["single", "data"])
def test_a_node_may_make_tensors_and_read_plain_attributes(strategy, devices):
    module = Function(
        lambda self, x: x * self.scale + torch.ones(3, device=x.device) + torch.ones(3), scale=torch.rand(3)
    )
    reference = copy.deepcopy(module)
    model = gm.parallelize(module, devices=devices, strategy=strategy)
    for _ in range(2):
        assert_same_call(model, reference, torch.randn(6, 3))
        module.scale = reference.scale = torch.rand(3)


def test_a_tapped_node_gives_all_rows_in_order(devices):
    x = gm.Input(3)
    hidden = (x >> nn.Linear(3, 4)).annotate("hidden")
    model, reference = parallel_pair(gm.Graph(x, hidden.tanh() * hidden), devices)
    run = model.run(batch := torch.randn(9, 3))
    run.backward(grad := torch.randn(9, 4))
    expected = reference.hidden(batch)
    expected.retain_grad()
    (expected.tanh() * expected).backward(grad)
    assert_close((run.value("hidden"), run.grad(hidden)), (expected, expected.grad))
    assert [str(piece.device) for piece in run.grad_shards("hidden")] == devices
    assert_close(torch.cat([piece.cpu() for piece in run.grad_shards(hidden)]), expected.grad)


def test_a_link_that_yields_zeros_is_named_and_avoided(sim):
    with sim.broken_link(1, 2):
        with pytest.warns(RuntimeWarning, match="from sim:1 to sim:2"):
            model, reference = parallel_pair(nn.Sequential(mlp(), nn.BatchNorm1d(2), nn.Linear(2, 2)), sim.DEVICES)
        assert_same_call(model, reference, torch.randn(8, 3))
        assert_close(model.clip_grad_norm_(0.1), nn.utils.clip_grad_norm_(reference.parameters(), 0.1))
        assert_same_state(model, reference)
    gm.parallelize(mlp(), devices=sim.DEVICES)  # Finds the link mended.


# Threads


def test_workers_run_at_the_same_time(devices):
    everyone = threading.Barrier(len(devices), timeout=20)

    def wait(x):
        if not x.is_meta:
            everyone.wait()
        return x * 2

    model, _ = parallel_pair(Function(wait), devices)
    assert_close(model(torch.ones(8, 3)), torch.full((8, 3), 2.0))
    assert_wholly_split(model, len(devices))


def test_replicas_persist_and_are_real_modules(devices):
    module, seen = mlp(), []
    module[0].register_forward_pre_hook(lambda layer, _: seen.append(layer))
    model = gm.parallelize(module, devices=devices, strategy="data")
    for rows, training in ((8, True), (9, False), (8, True)):
        model.train(training)(torch.randn(rows, 3))
    assert len(seen) == 3 * len(devices) and set(seen[: len(devices)]) == set(seen[-len(devices) :])
    assert len(set(seen[: len(devices)]) - {module[0]}) == len(devices)
    assert {type(layer) for layer in seen} == {nn.Linear}


@pytest.mark.parametrize("error", [ValueError("bad shard"), KeyboardInterrupt()], ids=["exception", "interrupt"])
def test_a_failure_in_one_replica_changes_nothing_and_the_next_call_works(error, workers):
    def fail_on_short_shard(x):
        if len(x) == 2 and not x.is_meta:
            raise error
        return x

    module = nn.Sequential(nn.BatchNorm1d(3), Function(fail_on_short_shard), nn.BatchNorm1d(3))
    model, reference = parallel_pair(module, workers(3))
    with pytest.raises(type(error)) as caught:
        model(torch.randn(8, 3))
    assert caught.value is error
    if isinstance(error, Exception):
        assert "node '1'" in error.__notes__[0] and "shard 3 of 3" in error.__notes__[1]
    assert_same_call(model, reference, torch.randn(9, 3))


def test_one_model_serves_several_threads(devices):
    model, reference = parallel_pair(mlp(), devices)
    batches, results = [torch.randn(4 + k, 3) for k in range(4)], {}

    def serve(k):
        results[k] = [model(batches[k]) for _ in range(10)]

    threads = [threading.Thread(target=serve, args=(k,)) for k in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert_close([results[k] for k in range(4)], [[reference(batch)] * 10 for batch in batches])


def test_a_checkpoint_around_the_model_recomputes_it_exactly(devices):
    model, reference = parallel_pair(nn.Sequential(mlp(), nn.BatchNorm1d(2), nn.Tanh()), devices)
    x = (torch.randn(8, 3),)
    wrapped = [Function(lambda x, each=each: checkpoint(each, x, use_reentrant=False)) for each in (model, reference)]
    assert_close(*[forward_backward(each, x, {}) for each in wrapped])
    assert_close(gradients(model), gradients(reference))
    assert_ran_whole(model, "saved-tensor hooks")


def test_function_transforms_see_through_a_parallel_model(devices):
    model, reference = parallel_pair(mlp(), devices)
    x = torch.randn(4, 3)
    assert_close(torch.func.jvp(model, (x,), (x,)), torch.func.jvp(reference, (x,), (x,)))
    model, reference = parallel_pair(mlp(), ["cpu", "cpu"])  # Simulated devices cannot copy a transform's gradients.
    assert_close(torch.func.jacrev(model)(x), torch.func.jacrev(reference)(x))


def test_a_parametrized_rnn_stays_split(devices):
    def build():
        torch.manual_seed(1)
        return nn.utils.parametrizations.weight_norm(nn.GRU(3, 2, batch_first=True), "weight_hh_l0")

    model, reference = gm.parallelize(build(), devices=devices, strategy="data"), build()
    for _ in range(2):
        assert_same_call(model, reference, x := torch.randn(8, 4, 3))
        assert_wholly_split(model, len(devices))
        assert gm.verify(model, x).ok
