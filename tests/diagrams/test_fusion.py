"""A picture marks the groups that a real call fuses, and no others."""

import dataclasses
from unittest import mock

import pytest
import torch
from torch import nn

import graphmod as gm
from graphmod.diagrams import subjects
from graphmod.diagrams.model import blocks_in
from graphmod.fusion.calls import BlockCall
from graphmod.layers import ConcatTable, JoinTable
from tests.diagrams.scene import Scene
from tests.fusion.support import Branches
from tests.ranks.support import on_ranks
from tests.support import seated
from tests.sweeps import pairs
from viz.gallery import ensemble


def marked(subject, **options):
    diagram = subjects.read(subject, None, gradients=True, fusion=True, **options)
    return {(block.fused.kind, block.fused.paths) for block in blocks_in(diagram.parts) if block.fused}


def really_fused(model, *inputs):
    """In a steady call."""
    seen, observed = set(), BlockCall._observed

    def note(call, operands):
        if (results := observed(call, operands)) is not None:
            groups = call.block.groups
            seen.update((call.block.kind(g).value, tuple(step.origin.name for step in g.steps)) for g in groups)
        return results

    model(*inputs)
    with mock.patch.object(BlockCall, "_observed", note):
        model(*inputs)
    return seen


def towers(*middle, lanes=12):
    return [nn.Sequential(nn.Linear(8, 8), *[make() for make in middle], nn.Linear(8, 2)) for _ in range(lanes)]


def joined(branches):
    x = gm.Input(8, name="x")
    return gm.Graph(x, (x >> ConcatTable(*branches)).annotate("towers") >> JoinTable(1))


def hooked():
    branches = towers(nn.Tanh, lanes=32)
    branches[3][1].register_forward_hook(lambda *_: None)
    return joined(branches)


def apart(branches):
    x = gm.Input(8, name="x")
    return gm.Graph(x, [(x >> branch).annotate(f"tower{place}") for place, branch in enumerate(branches)])


def with_a_hooked_weight():
    branches = towers(nn.Tanh)
    branches[3][0].weight.register_hook(lambda grad: grad)
    return joined(branches)


def recomputed():
    x = gm.Input(8, name="x")
    return gm.Graph(x, [(x >> branch).recompute() for branch in towers(nn.Tanh)])


def unequal():
    """The lanes look alike until they have values."""
    x, shared = gm.Input(8, name="x"), nn.Linear(8, 8)
    return gm.Graph(x, [(x.unsqueeze(1).expand(-1, 1 + place, -1) >> shared).tanh() for place in range(16)])


def unrolled():
    x, cell = gm.Input(8, name="x"), nn.Linear(1, 8)
    columns, hidden = x.unsqueeze(2), x
    for step in range(8):
        hidden = ((columns[:, step] >> cell) + hidden).tanh()
    return gm.Graph(x, hidden)


MODELS = {  # With whether anything is fused for a few rows.
    "towers": (lambda: joined(towers(nn.ReLU, nn.Dropout)), True),
    "norms": (lambda: joined(towers(lambda: nn.BatchNorm1d(8), nn.ReLU)), True),
    "layer norms": (lambda: joined(towers(lambda: nn.LayerNorm(8), lanes=24)), True),
    "apart": (lambda: apart(towers(*[nn.Tanh] * 8)), True),
    "short and apart": (lambda: apart(towers(nn.Tanh)), False),
    "widths": (lambda: joined([nn.Linear(8, 1 + place) for place in range(24)]), True),
    "unrolled": (unrolled, True),
    "imported": (lambda: gm.from_module(Branches(towers(nn.GELU), torch.hstack), (torch.randn(4, 8),)), True),
    "a hook": (hooked, True),
    "few": (lambda: joined(towers(nn.Tanh, lanes=2)), False),
    "a hooked weight": (with_a_hooked_weight, True),
    "recomputed": (recomputed, False),
    "unequal": (unequal, False),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_graph_marks_what_its_call_fuses(name):
    make, fuses = MODELS[name]
    graph = make()
    assert (groups := marked(graph)) == really_fused(graph, torch.randn(4, 8)) and bool(groups) == fuses


@pytest.mark.parametrize(("name", "strategy"), pairs(MODELS, ["single", "data", "pipeline", "model"]))
def test_a_model_marks_what_its_call_fuses(name, strategy):
    x, options = torch.randn(8, 8), {"microbatches": 2} if strategy == "pipeline" else {}
    model = gm.parallelize(MODELS[name][0](), (x,), devices=["cpu"] * 2, strategy=strategy, costs="estimate", **options)
    assert marked(model) == marked(model.module, plan=model.plan) == really_fused(model, x)


def test_the_size_of_a_shard_decides():
    found = {}
    for rows, workers in [(64, 1), (16384, 1), (16384, 16)]:
        x = torch.randn(rows, 8)
        model = gm.parallelize(joined(towers(nn.Tanh)), (x,), devices=["cpu"] * workers, strategy="data")
        found[rows, workers] = marked(model)
        assert found[rows, workers] == really_fused(model, x)
    assert found[64, 1] and found[16384, 16] and not found[16384, 1]


def test_lanes_on_two_workers_are_two_groups():
    graph, x = apart(towers(*[nn.Tanh] * 8, lanes=24)), torch.randn(4, 8)
    seats = {f"tower{lane}.{layer}": (lane // 12,) for lane in range(24) for layer in range(10)}
    model = seated(graph, ["cpu", "cpu"], seats, example=(x,))
    assert (groups := marked(model)) == really_fused(model, x)
    assert {len(paths) for _, paths in groups} == {12}


def test_tables_pins_and_spans_mark_what_their_calls_fuse():
    x, given = gm.Input(8, name="x"), torch.randn(8, 8)
    table = gm.Graph(x, x >> gm.DataParallelTable(ConcatTable(*towers(*[nn.Tanh] * 8)), ["cpu", "cpu"]))
    pinned = gm.Graph(x, (x >> ConcatTable(*towers(*[nn.Tanh] * 8))).on("cpu"))
    for graph in (table, pinned):
        assert marked(graph) == really_fused(graph, given) != set()
    plan = gm.plan(graph := joined(towers(nn.Tanh)), (given,), devices=["cpu"])
    plan = dataclasses.replace(plan, nodes=tuple(dataclasses.replace(node, span=0) for node in plan.nodes))
    assert marked(model := gm.parallelize(graph, plan=plan)) == really_fused(model, given) == set()


def test_nothing_is_marked_where_nothing_is_fused():
    graph, x = ensemble(), torch.randn(4, 32)
    assert "fused" in gm.draw(graph).source
    compiled = gm.parallelize(graph, (x,), devices=["cpu"], compile={"backend": "eager"})
    for subject in (compiled, graph.run(x), ConcatTable(*towers(nn.Tanh))):
        assert "fused" not in gm.draw(subject).source
    with gm.unfused():
        assert "fused" not in gm.draw(graph).source


def test_ranks_mark_what_they_fuse():
    def compare():
        found = []
        for strategy in ("data", "sharded"):
            torch.manual_seed(0)
            graph, x = joined(towers(nn.Tanh)), torch.randn(8, 8)
            model = gm.parallelize(graph, (x,), strategy=strategy, costs="estimate")
            found.append((len(marked(model)), marked(model) == really_fused(model, x)))
        return found

    assert on_ranks(2, compare) == [[(3, True), (0, True)]] * 2


def test_the_marks_are_on_the_users_own_nodes():
    model = gm.parallelize(graph := ensemble(), (torch.randn(4, 32),), devices=["cpu"])
    for view in ("forward", "backward"):
        scene = Scene(model, view=view)
        assert "fused with 15 others: one wider layer" in scene.node("members.0.0").text
        assert "fused with 15 others: one batched operation" in scene.node("members.0.2").text
    assert "48 nodes fused" in Scene(model, depth=0).node("members").lines
    assert "fused if small, with 15 others:" in Scene(graph).node("members.0.1").lines


def test_copies_that_fuse_in_different_ways_say_so():
    x = gm.Input(8, name="x")
    stacks = [nn.Sequential(*[each for _ in range(4) for each in (nn.Linear(8, 8), nn.ReLU())]) for _ in range(16)]
    graph = gm.Graph(x, (x >> ConcatTable(*stacks)).annotate("towers") >> JoinTable(1))
    text = " ".join(Scene(graph).node("towers.0.0").lines)
    kinds = {kind for kind, paths in marked(graph) if "towers.0.2" in paths}
    assert f"one wider layer in 16 of 64 copies {kinds.pop()} in 48 of 64 copies" in text
