"""Files that are damaged, foreign, too large, or that name what a file may not."""

import copy
import os
import random
import sys

import pytest
import safetensors.torch
import torch
from torch import nn

import graphmod as gm
from graphmod.storage import catalogue, container, limits, load, save
from tests.storage import version1
from tests.storage.support import graph_of, parts_of, rewrite, write_text
from tests.sweeps import LONG

X = {"node": 0}


@pytest.fixture
def saved(path):
    save(graph_of(nn.Linear(2, 2)), path)
    return path


def refused(path, reason=None, **options):
    with pytest.raises(gm.GraphError, match=reason) as caught:
        load(path, **options)
    assert path.name in str(caught.value)


def with_node(path, **node):
    rewrite(path, lambda document: document["modules"][-1]["graph"]["nodes"].__setitem__(1, {"name": "it", **node}))
    return path


def test_a_truncated_file(saved):
    whole = saved.read_bytes()
    for length in [*range(0, len(whole), 37), len(whole) - 1]:
        saved.write_bytes(whole[:length])
        refused(saved, "truncated")


def test_any_flipped_bit_is_noticed(saved):
    whole = saved.read_bytes()
    for place in range(len(whole)):
        saved.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        refused(saved)


def test_foreign_files(path):
    torch.save(nn.Linear(2, 2), path)
    refused(path, "not a graph file")
    safetensors.torch.save_file({"weight": torch.ones(1)}, path)
    refused(path, "no graph in it")
    for text in ["", "[]", "{", '{"version": "1"}', '{"version": 0}', '{"version": NaN}', "9" * 10_000]:
        write_text(path, text)
        refused(path, "damaged")
    refused(path.parent, "not a regular file")
    os.mkfifo(pipe := path.with_name("pipe"))
    refused(pipe, "not a regular file")


def test_a_newer_file(path):
    write_text(path, '{"version": 2, "anything": "else"}')
    refused(path, r"version 2(.|\n)*Upgrade graphmod")


def test_limits_of_size_and_nesting(path):
    path.write_bytes((limits.MAX_HEADER_BYTES + 1).to_bytes(8, "little") + b"{")
    refused(path, "64 MiB")
    write_text(path, "[" * 100_000)
    refused(path, "nested past the limit")
    write_text(path, "[" + "[]," * limits.MAX_VALUES + "0]")
    refused(path, "5,000,000 values")


@pytest.mark.parametrize("kind", ["deep", "containers", "graphs"])
def test_modules_that_nest_or_multiply_past_the_limits(kind, saved):
    def grow(document):
        graph = document["modules"].pop()
        graph["graph"]["nodes"].append({"name": "again", "module": "it", "args": [{"node": 1}]})
        for index in range(2000 if kind == "deep" else 40):
            children = {"0": index} if kind == "deep" else {"0": index, "1": index}
            container = {"class": "torch.nn.Sequential", "training": True, "children": children}
            document["modules"].append(graph | {"children": {"it": index}} if kind == "graphs" else container)

    rewrite(saved, grow)
    refused(saved, "past the limit")


def test_modules_that_nothing_holds_count_towards_the_limit(saved):
    def grow(document):
        for index in [*range(1, 18), *[18] * 10]:
            children = {"0": index, "1": index}
            document["modules"].append({"class": "torch.nn.Sequential", "training": True, "children": children})

    rewrite(saved, grow)
    refused(saved, "past the limit")


BARRED = """os.getcwd builtins.eval builtins.getattr builtins.max operator.attrgetter operator.setitem operator.ior
    torch.load torch.save torch.from_file torch.compile torch.manual_seed torch.set_default_dtype torch.fork
    torch.lobpcg torch.vmap torch.sparse_coo_tensor torch.hub.load torch.Tensor.apply_ torch.Tensor.numpy
    torch.nn.functional.handle_torch_function torch.nn.Linear this.s"""


@pytest.mark.parametrize("name", BARRED.split())
def test_functions_outside_the_catalogue(name, saved):
    refused(with_node(saved, function={"object": name}, args=[X]), "at node 'it', it names")
    refused(with_node(saved, function={"object": {"custom": name}}, args=[X]), "load imports nothing")
    assert "this" not in sys.modules


def test_the_catalogue_has_nothing_for_files_or_global_state():
    words = {"file", "load", "save", "seed", "hook", "compile", "import", "set", "numpy", "ptr", "dlpack", "share"}
    names = [name.rpartition(".")[2] for name in catalogue.functions().objects] + list(catalogue.methods())
    assert {name for name in names if words.intersection(name.split("_"))} == {"is_set_to"}


NAMES = """__class__ __reduce_ex__ __setitem__ _base apply_ map_ register_hook numpy tofile dump format format_map
    untyped_storage data_ptr share_memory_ backward set_ grad_fn as_subclass load_state_dict gi_frame a.b"""


@pytest.mark.parametrize("name", NAMES.split())
def test_methods_and_attributes_that_lead_to_code(name, saved):
    refused(with_node(saved, method=name, args=[X]), "may not call")
    refused(with_node(saved, function="getattr", args=[X, name]), "may not read")


@pytest.mark.parametrize(
    "node",
    [
        {"function": "getattr", "args": [X, X]},
        {"function": "getattr", "args": [{"held": "it"}, "reset_parameters"]},
        {"function": {"partial": ["getattr", [], {"dict": []}]}, "args": [X]},
        {"function": {"object": "operator.getitem"}, "args": [{"held": "it"}, "__dict__"]},
        {"function": {"object": "operator.getitem"}, "args": [[{"module": 0}], 0]},
        {"function": {"class": "torch.nn.Linear"}, "args": [1, 1]},
        {
            "function": {"object": "torch.nn.functional.triplet_margin_with_distance_loss"},
            "kwargs": {"distance_function": X},
        },
        {"method": "sort", "args": [[1]], "kwargs": {"key": X}},
        {"method": "reset_parameters", "args": [{"held": "it"}]},
        {"method": "compile", "args": [{"held": "it"}], "defined_by": "torch.relu"},
        {"method": "unheard_of", "args": [X]},
        {"method": "relu"},
        {"module": "apply", "args": [X]},
        {"module": "it", "args": [{"node": 1}]},
        {"module": "it", "args": [{"node": -1}]},
        {"input": {"shape": [-1], "dtype": None, "batch_dim": "auto"}},
    ],
)
def test_calls_that_break_a_rule(node, saved):
    refused(with_node(saved, **node), "at node 'it'")


@pytest.mark.parametrize("name", ["forward", "_call_impl", "_compiled_call_impl", "_forward_hooks", "__deepcopy__"])
def test_attributes_that_stand_in_for_machinery(name, saved):
    rewrite(saved, lambda document: document["modules"][0]["attributes"].update({name: {"object": "torch.relu"}}))
    refused(saved, name)


@pytest.mark.parametrize(
    ("module", "attribute", "value"),
    [
        (nn.GRU(1, 1), "_flat_weights_names", ["__dict__"]),
        (nn.GRU(1, 1), "_all_weights", {"range": [0, 10**15, 1]}),
        (nn.ParameterDict(), "_keys", {"dict": [["__class__", None]]}),
        (nn.ReLU(), "inplace", {"class": "torch.nn.Linear"}),
    ],
)
def test_attributes_that_standard_layers_would_act_on(module, attribute, value, path):
    save(graph_of(module), path)
    rewrite(path, lambda document: document["modules"][0]["attributes"].update({attribute: value}))
    refused(path)


def test_a_key_that_graph_has_as_a_method_is_moved_aside(saved):
    rewrite(saved, lambda document: document["modules"][-1].update(children={"apply": 0}))
    loaded = load(with_node(saved, module="apply", args=[X]))
    assert torch.equal(loaded(x := torch.ones(1, 2)), loaded.apply_(x))


@pytest.mark.parametrize("view", [(0, [5], [1]), (4, [1], [1]), (3, [2], [-1]), (0, [2**40, 2**40], [2**40, 1])])
def test_a_view_outside_its_block(view, saved):
    fields = dict(zip(("offset", "shape", "strides"), view, strict=True))
    rewrite(saved, lambda document: document["tensors"][0].update(view=fields))
    refused(saved, "outside")


@pytest.mark.filterwarnings("ignore:.*names devices")
def test_any_change_to_the_document_loads_or_is_a_graph_error(path):
    def places(value):
        keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
        return [place for key in keys for place in [(value, key), *places(value[key])]]

    original, tensors = parts_of(version1.PATH)
    del original["crc32"]
    chance, junk = random.Random(0), [None, -1, 0, 10**15, 1.5, "", "x", [], [[]], {}, X, {"range": [0, 10**15, 1]}]
    for _ in range(400 if LONG else 100):
        table, key = chance.choice(places(document := copy.deepcopy(original)))
        table.pop(key) if chance.random() < 0.2 else table.__setitem__(key, chance.choice(junk))
        safetensors.torch.save_file(tensors, path, {"graphmod": container.seal(document)})
        try:
            assert isinstance(load(path, custom=version1.CUSTOM), gm.Graph)
        except gm.GraphError as error:
            assert not isinstance(error.__cause__, RecursionError)
