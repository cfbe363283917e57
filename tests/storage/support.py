"""Comparing a loaded graph with its original, and rewriting the document inside a file."""

import json

import safetensors
import safetensors.torch
import torch

import graphmod as gm
from graphmod.storage import container, load, save
from tests.support import assert_close, forward_backward, gradients


def graph_of(module, inputs=1):
    nodes = [gm.Input() for _ in range(inputs)]
    return gm.Graph(nodes, gm.apply(module, *nodes).annotate("it"))


def round_trip(graph, path, custom=()):
    """The loaded graph, which must have the same keys and modes, and must save to the same bytes."""
    save(graph, path, custom=custom)
    first = path.read_bytes()
    loaded = load(path, custom=custom)
    assert list(loaded.state_dict()) == list(graph.state_dict())
    assert [each.training for each in loaded.modules()] == [each.training for each in graph.modules()]
    save(loaded, path, custom=custom)
    assert path.read_bytes() == first
    return loaded


def assert_same(loaded, graph, *inputs):
    """Every output, gradient and buffer is equal, to the last bit."""
    results = []
    for each in (loaded, graph):
        torch.manual_seed(3)
        each.zero_grad()
        results.append((forward_backward(each, inputs, {}), gradients(each), dict(each.state_dict())))
    assert_close(*results, tolerance=0)


def parts_of(path):
    with safetensors.safe_open(path, "pt") as file:
        names = file.keys()
        return json.loads(file.metadata()["graphmod"]), {name: file.get_tensor(name).clone() for name in names}


def rewrite(path, change):
    """Apply `change` to a file's document, and give it the right checksum."""
    document, tensors = parts_of(path)
    del document["crc32"]
    change(document)
    safetensors.torch.save_file(tensors, path, {"graphmod": container.seal(document)})


def write_text(path, text):
    safetensors.torch.save_file({}, path, {"graphmod": text})
