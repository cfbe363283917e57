"""Every graph that Lua nngraph ran gives the same output and gradients here, on one device or several."""

import pytest
import torch

import graphmod as gm
from tests.lua.loader import CASES, assert_call_matches, assert_close, assert_matches, build, flat, nested, read
from tests.ranks.support import on_ranks
from tests.sweeps import pairs, some

# On several devices, a short run takes a quarter of the random graphs, which are by far the largest.
RANDOM = [name for name in CASES if name.startswith("random")]
SPREAD = [name for name in CASES if name not in RANDOM or name in some(RANDOM, 4)]
every_case = pytest.mark.parametrize("name", CASES)


def shard_rows(rows, workers):
    """Which rows each worker gets: as many as the others, and the first ones one more."""
    return [piece.tolist() for piece in torch.arange(rows).tensor_split(workers) if len(piece)]


def assert_pieces(pieces, whole, devices):
    """`pieces` are the rows of `whole`, a tensor or table, shared out over `devices` in order."""
    shards = shard_rows(len(flat(whole)[0]), len(devices))
    assert len(pieces) == len(shards)
    for piece, rows, device in zip(pieces, shards, devices, strict=False):
        assert {tensor.device for tensor in flat(piece)} == {torch.device(device)}
        assert_close(piece, nested(lambda tensor, rows=rows: tensor[rows], whole))


def test_no_case_is_missing():
    assert len(CASES) == 64


@every_case
def test_run_matches_lua(name):
    case = build(name)
    assert_matches(case.graph, case)


@every_case
def test_plain_call_matches_lua(name):
    case = build(name)
    assert_call_matches(case.graph, case)


@pytest.mark.parametrize("name", [name for name in CASES if not read(name)["batch_separable"]])
def test_data_strategy_matches_lua_where_rows_mix(name, devices):
    case = build(name)
    model = gm.parallelize(case.graph, case.inputs, devices=devices, strategy="data")
    assert_matches(model, case)
    assert_call_matches(model, case)


@pytest.mark.parametrize(("name", "strategy"), pairs(some(SPREAD), ["single", "model", "pipeline", "auto"]))
def test_every_other_strategy_matches_lua(name, strategy, devices):
    case = build(name)
    model = gm.parallelize(case.graph, case.inputs, devices=devices, strategy=strategy)
    assert_matches(model, case)
    assert_call_matches(model, case)


def matches_on_a_rank(name, strategy):
    case = build(name)
    model = gm.parallelize(case.graph, case.inputs, strategy=strategy, costs="estimate")
    assert_matches(model, case)
    assert_call_matches(model, case)


@pytest.mark.parametrize(("name", "strategy"), pairs(some(SPREAD, start=1), ["data", "model", "pipeline"]))
def test_ranks_match_lua(name, strategy):
    on_ranks(2, matches_on_a_rank, name, strategy)


@pytest.mark.parametrize("name", [name for name in SPREAD if read(name)["batch_separable"]])
def test_data_strategy_matches_lua_and_splits_every_node_that_keeps_rows_apart(name, devices):
    case = build(name)
    model = gm.parallelize(case.graph, case.inputs, devices=devices, strategy="data")
    rows = tuple(map(len, shard_rows(len(flat(case.inputs)[0]), len(devices))))
    placed = {node.name: (node.placement, node.rows, node.reason) for node in model.plan.nodes}
    assert placed == dict.fromkeys(placed, ("split", rows, None))

    run = assert_matches(model, case)
    # Entries that a graph only passes on are never sent anywhere, so look at the nodes that compute one tensor.
    for node in placed.keys() & case.graph.find_nodes().keys():
        if isinstance(grad := run.grad(node), torch.Tensor):
            assert_pieces(run.grad_shards(node), grad.cpu(), devices)
    assert_call_matches(model, case)


@pytest.mark.parametrize("count", [1, 2, 3, 4])
@pytest.mark.parametrize("name", ["three_inputs", "three_inputs_uneven"])
def test_data_parallel_table_gives_each_device_its_rows_of_every_grad_input(name, count, workers):
    devices = workers(count)
    case = build(name, devices)
    run = assert_matches(case.graph, case)
    for node, grad_input in zip(case.input_names, case.grad_inputs, strict=True):
        assert_pieces(run.grad_shards(node), grad_input, devices)
    assert_call_matches(case.graph, case)
