"""A file does not depend on the devices of the machine that wrote it."""

import copy
import warnings

import pytest
import torch
from torch import nn

import graphmod as gm
from graphmod.storage import load, save
from tests.storage.support import assert_same, graph_of
from tests.support import assert_same_call

pytestmark = pytest.mark.usefixtures("float64")


def spread(first, second, devices):
    torch.manual_seed(0)
    x = gm.Input(4)
    y = (x >> nn.Linear(4, 4)).on(first).to(first).to(torch.device(first)).to(device=first)
    return gm.Graph(x, (y >> gm.DataParallelTable(nn.Linear(4, 4), devices) >> nn.Linear(4, 2)).on(second))


def test_a_parallel_model_saves_as_its_graph_does(devices, path):
    graph = graph_of(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 8), nn.Linear(8, 2)))
    save(reference := copy.deepcopy(graph), other := path.with_name("other"))
    save(gm.parallelize(graph, (x := torch.randn(8, 4),), devices=devices, strategy="data"), path)
    assert path.read_bytes() == other.read_bytes()
    assert_same(load(path), reference, x)


def test_weights_load_on_the_device_given(devices, path):
    module = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 4))
    module[1].weight = nn.Parameter(module[0].weight.t())
    module.register_buffer("phase", torch.randn(2, 3, dtype=torch.complex128).t())
    save(graph := graph_of(module), path)
    save(loaded := load(path, device=devices[0]), other := path.with_name("other"))
    assert {str(each.device) for each in loaded.state_dict().values()} == {devices[0]}
    assert other.read_bytes() == path.read_bytes()
    assert_same_call(loaded, graph, torch.randn(2, 4))
    with pytest.raises(gm.PlanError, match="cuda:99"):
        load(path, device="cuda:99")


def test_devices_that_exist_are_kept(devices, path):
    save(graph := spread(*devices[:2], devices), path)
    with warnings.catch_warnings(action="error"):
        loaded = load(path)
    assert [entry.marks for entry in loaded._structure.entries] == [entry.marks for entry in graph._structure.entries]
    assert loaded.data_parallel_table.devices == tuple(devices)
    assert_same_call(loaded, graph, torch.randn(8, 4))


@pytest.mark.parametrize(("named", "left"), [(["cuda:98", "tpu:1"], "auto"), (["cpu", "cuda:98", "cpu"], ("cpu",) * 2)])
def test_absent_devices_are_given_up_with_one_warning(named, left, path):
    x, reference = gm.Input(), spread("cpu", "cpu", ["cpu"])
    y = (x >> reference.linear).on("cuda:97").to("cuda:97").to(torch.device("cuda:97")).to(device="cuda:97")
    table = gm.DataParallelTable(reference.data_parallel_table.module, named)
    save(gm.Graph(x, (y >> table >> reference.linear_1).on("cuda:99")), path)
    with pytest.warns(UserWarning, match="does not have: 'cuda:98'.*'cuda:97', 'cuda:99'") as caught:
        loaded = load(path)
    assert len(caught) == 1 and caught[0].filename == __file__ and loaded.data_parallel_table.devices == left
    assert_same_call(loaded, reference, data := torch.randn(8, 4))
    assert_same_call(gm.parallelize(loaded, (data,), devices=["cpu"]), reference, data)
