"""What `save` refuses, and how it treats the file system."""

import os
import stat
import subprocess
import sys
import threading

import pytest
import safetensors.torch
import torch
from torch import nn

import graphmod as gm
from graphmod.storage import limits, load, save
from tests.storage.support import assert_same, graph_of, round_trip


def changed(change):
    change(module := nn.Linear(2, 2))
    return module


def holding(value):
    return changed(lambda module: vars(module).update(extra=value))


def cyclic():
    (items := []).append(items)
    return items


def aliased():
    module = nn.Linear(2, 2)
    module.register_buffer("bits", module.weight.detach().view(torch.int32))
    return module


class Slotted(nn.Module):
    __slots__ = ("scale",)


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.owners = [self]


REFUSED = {
    "has no name": lambda: lambda x: x,
    "it has a hook": lambda: changed(lambda module: module.register_forward_hook(print)),
    "has a hook": lambda: changed(lambda module: module.register_state_dict_pre_hook(print)),
    "a tensor has a hook": lambda: changed(lambda module: module.weight.register_hook(print)),
    "utils.parametrizations": lambda: nn.utils.spectral_norm(nn.Linear(2, 2)),
    "at 'it.1', it is a lazy": lambda: nn.Sequential(nn.ReLU(), nn.LazyLinear(2)),
    "at 'it.extra', a file cannot hold a value of type lock": lambda: holding(threading.Lock()),
    "contains itself": lambda: holding(cyclic()),
    "64 bits": lambda: holding(2**70),
    "sparse": lambda: holding(torch.eye(2).to_sparse()),
    "computed from others": lambda: holding(nn.Parameter(torch.ones(2)) * 2),
    "meta device": lambda: nn.Linear(2, 2, device="meta"),
    "hides Linear.forward": lambda: changed(lambda module: setattr(module, "forward", torch.relu)),
    "slots": Slotted,
    "cycle": Parent,
    "parallelized": lambda: gm.parallelize(nn.Linear(2, 2), (torch.ones(1, 2),), devices=["cpu"]),
    "named 'Twin'": lambda: nn.Sequential(*[type("Twin", (nn.Module,), {})() for _ in range(2)]),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_be_kept_is_refused_with_its_node(reason, path):
    with pytest.raises(gm.GraphError, match=rf"(?s)^node 'it' \(.*support\.py:\d+\) cannot be saved: .*{reason}"):
        save(graph_of(REFUSED[reason]()), path)
    assert not os.listdir(path.parent)


def test_a_node_in_a_nested_graph_is_named_by_its_path(path):
    with pytest.raises(gm.GraphError, match=r"node 'it\.it' "):
        save(graph_of(graph_of(lambda x: x)), path)


def test_one_memory_under_two_dtypes_is_refused(path):
    with pytest.raises(gm.GraphError, match=r"'it\.weight' and 'it\.bits'"):
        save(graph_of(aliased()), path)


@pytest.mark.parametrize("call", [lambda x: x.apply_(abs), lambda x: x.grad_fn, lambda x: x.storage()])
def test_a_call_that_load_would_refuse_is_refused(call, path):
    with pytest.raises(gm.GraphError, match="a file may not"):
        save(gm.Graph(x := gm.Input(), call(x)), path)


def test_only_graphs_are_saved(path):
    with pytest.raises(gm.GraphError, match="not Linear"):
        save(nn.Linear(2, 2), path)


def test_the_deepest_nesting_loads_and_runs_and_one_more_is_refused(path):
    value, graph = 0, nn.Linear(2, 2)
    for _ in range(limits.MAX_VALUE_DEPTH):
        value = {1: value}
    graph.extra = value
    for _ in range(limits.MAX_MODULE_DEPTH - 1):
        graph = graph_of(graph)
    assert_same(round_trip(graph, path), graph, torch.ones(1, 2))
    with pytest.raises(gm.GraphError, match="nested past the limit of 50"):
        save(graph_of(graph), path)


def test_sharing_that_doubles_at_each_level_is_refused(path):
    graph = graph_of(nn.Sequential(nn.ReLU()))
    for _ in range(40):  # After declaring, which would walk every path.
        graph.it[0] = nn.Sequential(graph.it[0], graph.it[0])
    with pytest.raises(gm.GraphError, match="as often as it is used"):
        save(graph, path)


def test_a_header_that_load_would_refuse_is_not_written(path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HEADER_BYTES", 100)
    with pytest.raises(gm.GraphError, match="past the limit"):
        save(graph_of(nn.ReLU()), path)
    assert not os.listdir(path.parent)


@pytest.mark.parametrize(("owner", "step"), [(safetensors.torch, "save_file"), (os, "fsync"), (os, "replace")])
@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_an_existing_file_survives_a_failure(owner, step, error, path, monkeypatch):
    def fail(*args):
        raise error

    path.write_bytes(b"earlier")
    monkeypatch.setattr(owner, step, fail)
    with pytest.raises(error):
        save(graph_of(nn.Linear(2, 2)), path)
    assert path.read_bytes() == b"earlier" and os.listdir(path.parent) == [path.name]


def test_permissions_are_ordinary_and_links_are_followed(path):
    (plain := path.with_name("plain")).touch()
    save(graph_of(nn.ReLU()), path)
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    (link := path.with_name("latest")).symlink_to(path)
    save(graph_of(nn.Tanh()), str(link))
    assert link.is_symlink() and stat.S_IMODE(path.stat().st_mode) == 0o640 and type(load(path).it) is nn.Tanh


def test_a_missing_file_or_folder_is_an_os_error(path):
    with pytest.raises(FileNotFoundError, match="inner"):
        save(graph_of(nn.ReLU()), path / "inner")
    with pytest.raises(FileNotFoundError):
        load(path)


def test_loaded_weights_do_not_depend_on_the_file(path):
    save(graph := graph_of(nn.Linear(64, 64)), path)
    loaded = load(path)
    if os.path.exists("/proc/self/maps"):
        with open("/proc/self/maps") as maps:
            assert str(path) not in maps.read()
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert_same(loaded, graph, torch.randn(2, 64))


def test_another_process_writes_the_same_bytes(path):
    module = holding(set("abcdefgh"))
    for name in "abcdefgh":
        module.register_buffer(name, torch.ones(1), persistent=False)
    save(graph_of(module), path)
    code = "import sys; from graphmod.storage import load, save; save(load(sys.argv[1]), sys.argv[2])"
    subprocess.run([sys.executable, "-c", code, path, other := path.with_name("other")], check=True)
    assert other.read_bytes() == path.read_bytes()
