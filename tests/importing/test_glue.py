"""The nodes between an imported model's modules: their generated code, and what is known of it."""

import collections
import copy
import math
import pickle
import sys

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import graphmod as gm
from benchmarks.workloads import GPT
from graphmod.devices import CPU
from graphmod.importing.blocks import Block, Branch, Operation
from graphmod.importing.glue import Glue
from graphmod.ir.lowering import Lowering
from graphmod.ir.structure import Composite, Method, Ref
from tests.importing.support import assert_same_seeded_call, imported
from tests.support import Function, assert_close

pytestmark = pytest.mark.usefixtures("float64")
Pair = collections.namedtuple("Pair", "first second")


class Double(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return 2 * x

    @staticmethod
    def backward(context, grad):
        return 2 * grad


def around(function):
    return Function(lambda self, x: self.last(function(self.first(x))), first=nn.Linear(4, 4), last=nn.Identity())


def glue_of(graph):
    return [entry.target for entry in graph._structure.entries if isinstance(entry.target, Composite)]


def steps_of(graph):
    lowering = Lowering()
    lowering.root(graph, (lowering.input("x"),), {}, called=True)
    return lowering.lowered.steps


def checked(x):
    if x.dtype != torch.float64:
        raise TypeError("only doubles")
    return x.sin().cos()


def filled(x):
    y = x.sin()
    y[:, 0] = 1
    return y.add_(1).cos()


@pytest.mark.parametrize(
    ("function", "standard", "static"),
    [
        (lambda x: (x @ x.T / math.sqrt(x.size(1))).softmax(dim=-1), True, True),
        (lambda x: x.view(x.size(0), 2, -1)[..., : x.size(1) // 4] * numpy.sqrt(x.size(1)), True, True),
        (lambda x: x + torch.arange(x.size(1), device=x.device).to(x.dtype), True, True),
        (lambda x: torch.cat([x, 1 - x, x.new_ones(x.shape)], 1), True, True),
        (lambda x: x.masked_fill(x < 0, torch.finfo(x.dtype).min).exp(), True, True),
        (lambda x: x.sin() if x.size(0) > 3 else x.cos(), True, True),
        (filled, True, True),
        (checked, True, True),
        (lambda x: x[x > 0].sum(), True, False),
        (lambda x: x * x.max().item(), True, False),
        (lambda x: x.sin() if x.sum() > 0 else x.cos(), True, False),
        (lambda x: x.sin() if x.size(0) > 1 else x.sum() * (x > 0).nonzero().size(0), True, False),
        (lambda x: torch.where(x > 0)[0] * 2, True, False),
        (lambda x: x[:, : (x[0] > -9).sum()].sin(), True, False),
        (lambda x: x.narrow(1, (x[0, 0] > 0).long(), 2).sin(), True, False),
        (lambda x: x + torch.arange(x.size(1)), False, True),
        (lambda x: x + torch.ones(4, device="cpu"), False, True),
        (lambda x: x + torch.tensor([1.0, 2, 3, 4]), False, True),
        (lambda x: x.to("cpu").sin(), False, True),
        (lambda x: x.to(CPU).sin(), False, True),
        (lambda x: x.sin() if x.size(0) > 1 else x + torch.ones(4), False, True),
        (lambda x: x.sin() if x.dtype == torch.float64 else x - x.mean(0), False, True),
        (lambda x: x.cpu().sin(), False, False),
        (lambda x: Double.apply(x).sin(), False, False),
    ],
)
def test_what_is_known_of_glue(function, standard, static):
    graph, reference = imported(around(function), torch.randn(5, 4))
    found = glue_of(graph)
    assert found and (all(each.standard for each in found), all(each.static for each in found)) == (standard, static)
    for rows in (5, 2, 1):
        assert_same_seeded_call(graph, reference, torch.randn(rows, 4))


def test_glue_that_updates_statistics_is_not_standard():
    class Norm(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(4))
            self.register_buffer("variance", torch.ones(4))

        def forward(self, x):
            return F.batch_norm(x.sin(), self.mean, self.variance, training=False).cos()

    assert not all(step.is_standard() for step in steps_of(gm.from_module(Norm(), torch.randn(5, 4))))


def test_every_step_of_gpt_is_standard_and_its_glue_is_static():
    graph = gm.from_module(GPT(24, 2, words=64), torch.randint(64, (2, 8)))
    assert [step.title for step in steps_of(graph) if not step.is_standard()] == []
    assert all(each.static for each in glue_of(graph))


def test_glue_enters_no_python_function_but_its_own():
    *_, glue = glue_of(
        gm.from_module(around(lambda x: (x.view(x.size(0), 2, 2)[:, 0] + 1).sum(dim=1)), torch.ones(5, 4))
    )
    x, entered = torch.randn(5, 4), []
    sys.setprofile(lambda frame, event, _: entered.append(frame.f_code) if event == "call" else None)
    try:
        glue.function(x)
    finally:
        sys.setprofile(None)
    assert entered == [glue.function.__code__]


def test_text_and_tables_of_any_kind_pass_through_unread():
    text = "'); raise SystemExit #\n"
    lines = (
        Operation(1, dict, (), {text: Ref(0), "class": text}),
        Operation(2, Method("get"), (Ref(1), text), {}),
    )
    glue = Glue(text, Block(lines, Pair({text: Ref(2)}, [Ref(1)])), (), ())
    assert glue(3) == Pair({text: 3}, [{text: 3, "class": text}]) and type(glue(3)) is Pair


def test_branches_may_nest_deeper_than_python_indents():
    block = Block((), Ref(1))
    for place in range(110, 1, -1):
        block = Block((Branch(place, Ref(0), block, Block((), place)),), Ref(place))
    glue = Glue("deep", block, (), ())
    assert (glue(True, "innermost"), glue(False, "innermost")) == ("innermost", 2)


@pytest.mark.parametrize("duplicate", [lambda graph: graph, copy.deepcopy, lambda g: pickle.loads(pickle.dumps(g))])
def test_a_compiler_may_be_the_first_to_call_it(duplicate):
    ids = torch.randint(64, (2, 8))
    graph = gm.from_module(model := GPT(24, 1, words=64).eval(), ids)
    torch.compiler.reset()
    assert_close(torch.compile(duplicate(graph), backend="eager", fullgraph=True)(ids), model(ids))
    assert_close(torch.export.export(duplicate(graph), (ids,)).module()(ids), model(ids))


def test_glue_that_was_pickled_without_findings_runs_and_claims_nothing():
    (glue,) = glue_of(gm.from_module(around(lambda x: x.sin().cos()), x := torch.randn(5, 4)))
    del glue.standard, glue.static
    earlier = pickle.dumps(glue, 0).replace(b"graphmod.importing.blocks", b"graphmod.importing.glue")
    loaded = pickle.loads(earlier)
    assert torch.equal(loaded(x), x.sin().cos()) and not loaded.standard and not loaded.static
