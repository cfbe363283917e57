"""A version 1 file must load, and compute the same, for good."""

import json
from pathlib import Path

import torch

from graphmod.ir.structure import Marks
from graphmod.storage import load
from tests.storage import version1
from tests.support import assert_close


def results(graph):
    x = torch.linspace(-1, 1, 12, dtype=torch.float64).view(3, 4).requires_grad_()
    steps = torch.linspace(2, -1, 12, dtype=torch.float64).view(3, 2, 2).requires_grad_()
    output = graph(x, steps=steps)
    found = {"joined": output["joined"], "max": output[0][0], "twice": output[0][1][0]}
    sum(each.sin().sum() for each in found.values()).backward()
    found |= {f"grad {name}": each.grad for name, each in [("x", x), ("steps", steps), *graph.named_parameters()]}
    real = {
        name: torch.view_as_real(each) if each.is_complex() else each
        for name, each in found.items()
        if each is not None
    }
    return {name: each.flatten().tolist() for name, each in real.items()}


def test_the_kept_file_gives_what_its_graph_gave():
    graph = load(version1.PATH, custom=version1.CUSTOM)
    expected = json.loads(version1.PATH.with_suffix(".json").read_text())
    assert list(graph.state_dict()) == expected["keys"]
    assert_close(results(graph), expected["results"])
    marks = {entry.name: entry.marks for entry in graph._structure.entries}
    assert graph.name == "version 1" and marks["twice"] == Marks("A(B(A(x)))", (("fillcolor", "gold"),), None, True)
    assert graph.nested.linear is graph.linear and graph.nested.linear_1.weight is graph.linear.weight
    assert graph.nested.linear_2.weight.data_ptr() == graph.linear.weight.data_ptr()
    assert graph.gate.settings == {"power": 2, (1, None): [float("inf"), b"\x01"]}


def test_pickles_of_version_1_load_and_compute_the_same():
    """A graph with a declared function, an imported graph, and a parallelized model."""
    stored = torch.load(Path(__file__).with_name("version1-pickle.pt"), weights_only=False)
    assert_close([model(stored["input"]) for model in stored["models"]], stored["outputs"], 1e-6)
