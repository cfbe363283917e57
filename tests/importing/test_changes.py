"""Whatever an opened `forward` has read is watched, and nothing else is."""

import argparse
import collections
import contextvars
import copy
import dataclasses
import functools
import itertools
import os
import pickle
import sys
import time
import types

import cloudpickle
import pytest
import torch
import transformers as hf
from torch import nn

import graphmod as gm
from graphmod.errors import Outdated
from tests.importing.support import imported
from tests.support import assert_close

pytestmark = pytest.mark.usefixtures("float64")
HERE = sys.modules[__name__]
HEAT, UNREAD, OPTIONS, LOG = 2.0, 1.0, {"heat": 2.0, "unread": 1.0}, []
CONTEXT = contextvars.ContextVar("heat", default=2.0)


class Net(nn.Module):
    def __init__(self, read, config=None):
        super().__init__()
        self.linear, self.norm, self.read, self.config = nn.Linear(4, 4), nn.BatchNorm1d(4), read, config

    def forward(self, x):
        return self.norm(self.linear(x)) * self.read(self)


@dataclasses.dataclass
class Record:
    heat: object = 2.0
    unread: float = 1.0


@dataclasses.dataclass(slots=True)
class Slotted:
    heat: object = 2.0
    unread: float = 1.0


class Derived(Record):
    @property
    def double(self):
        return 2 * self.heat


class Attributes(dict):
    __setattr__ = dict.__setitem__

    def __getattr__(self, name):
        if name not in self:
            raise AttributeError(name)
        return self[name]


class Aliased(hf.PreTrainedConfig):
    attribute_map = {"heat": "temperature"}  # noqa: RUF012


def assert_noticed(model, harmless, change, name=""):
    graph, x = imported(model.eval(), torch.randn(3, 4))[0], torch.randn(5, 4)
    assert_close(graph(x), model(x))
    watch = graph._own_executor().direct.watch
    harmless()
    assert watch.holds()
    assert_close(graph(x), model(x))
    change()
    graph.train()
    with pytest.raises(Outdated, match=f"since the model was imported, .*{name}.* has changed"):
        graph(x)
    assert model.norm.num_batches_tracked == 0


def heat_of(config):
    return config.heat


def through_variable(model):
    inner = model.config.heat
    return inner.heat


KINDS = [Record, Slotted, types.SimpleNamespace, argparse.Namespace, Attributes, hf.PreTrainedConfig, Aliased]
KINDS += [lambda **values: type("Space", (), values)]
READS = [lambda m: m.config.heat.heat, lambda m: heat_of(m.config.heat), through_variable]
READS += [lambda m: getattr(m.config.heat, "heat", 0)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("read", READS)
def test_an_attribute_deep_in_a_configuration(kind, read):
    outer = kind(heat=(inner := kind(heat=2.0, unread=1.0)), unread=1.0)

    def harmless():
        outer.unread = inner.unread = 5.0

    assert_noticed(Net(read, outer), harmless, lambda: setattr(inner, "heat", 3.0), "config")


@pytest.mark.parametrize(
    ("config", "read", "change"),
    [
        ({"a": {"b": 2.0}}, lambda m: m.config["a"]["b"], lambda c: c["a"].update(b=3.0)),
        ({}, lambda m: m.config.get("a", 2.0), lambda c: c.update(a=3.0)),
        ({}, lambda m: 2.0 if "a" in m.config else 3.0, lambda c: c.update(a=3.0)),
        ({"a": [Record()]}, lambda m: sum(each.heat for each in m.config["a"]), lambda c: c["a"].append(Record())),
        ({"a": [Record()]}, lambda m: m.config["a"][-1].heat, lambda c: setattr(c["a"][0], "heat", 3.0)),
        ({"a": Derived()}, lambda m: m.config["a"].double, lambda c: setattr(c["a"], "heat", 3.0)),
        ({"a": Record()}, lambda m: vars(m.config["a"])["heat"], lambda c: setattr(c["a"], "heat", 3.0)),
        ({"a": Record()}, lambda m: dataclasses.astuple(m.config["a"])[0], lambda c: setattr(c["a"], "heat", 3.0)),
        ({"a": {"heat": 2.0}}, lambda m: Record(**m.config["a"]).heat, lambda c: c["a"].update(heat=3.0)),
        ({"a": {1, 2}}, lambda m: max(m.config["a"]), lambda c: c["a"].add(3)),
        ({"a": collections.UserDict(b=2.0)}, lambda m: m.config["a"]["b"], lambda c: c["a"].update(b=3.0)),
        ({"a": functools.partial(heat_of, Record())}, lambda m: m.config["a"](), lambda c: c.update(a=lambda: 3.0)),
    ],
)
def test_an_entry_of_a_dict(config, read, change):
    assert_noticed(Net(read, config), lambda: config.update(unread=1), lambda: change(config), "config")


def helper():
    return HEAT


def with_default(options=OPTIONS):
    return options["heat"]


def logged(model):
    LOG.append("called")
    OPTIONS["unread"] = 7.0
    return HEAT


@functools.cache
def cached():
    return Record()


@pytest.mark.parametrize(
    ("read", "change", "name"),
    [
        (lambda m: HEAT, lambda patch: patch.setattr(HERE, "HEAT", 3.0), "HEAT"),
        (lambda m: helper(), lambda patch: patch.setattr(HERE, "HEAT", 3.0), "HEAT"),
        (lambda m: HERE.HEAT, lambda patch: patch.setattr(HERE, "HEAT", 3.0), "HEAT"),
        (logged, lambda patch: patch.setattr(HERE, "HEAT", 3.0), "HEAT"),
        (lambda m: helper(), lambda patch: patch.setattr(HERE, "helper", lambda: 3.0), "helper"),
        (lambda m: with_default(), lambda patch: patch.setitem(OPTIONS, "heat", 3.0), "heat"),
        (lambda m: cached().heat, lambda patch: patch.setattr(cached(), "heat", 3.0), "heat"),
        (lambda m: float(os.environ.get("HEAT", 2)), lambda patch: patch.setenv("HEAT", "3"), "environ"),
        (lambda m: 2 if os.getenv("HEAT") else 3, lambda patch: patch.setenv("HEAT", "3"), "environ"),
        (lambda m: CONTEXT.get(), lambda patch: CONTEXT.set(CONTEXT.get() + 1), "CONTEXT"),
        (lambda m: torch.get_default_dtype().itemsize, lambda patch: torch.set_default_dtype(torch.float32), "dtype"),
    ],
)
def test_a_global(read, change, name, monkeypatch):
    def harmless():
        monkeypatch.setattr(HERE, "UNREAD", 2.0), monkeypatch.setenv("UNREAD", "1")
        LOG.append("more"), OPTIONS.update(unread=len(LOG))

    assert_noticed(Net(read), harmless, lambda: change(monkeypatch), name)


def test_a_closure_variable_also_of_a_base_class():
    heat, unread = 2.0, 1.0

    class Base(Net):
        def forward(self, x):
            if self.read:
                return self.norm(x) * sum(heat for _ in "a")
            return unread

    class Child(Base):
        def forward(self, x):
            return super().forward(self.linear(x))

    def harmless():
        nonlocal unread
        unread = 2.0

    def change():
        nonlocal heat
        heat += 1

    assert_noticed(Child(True), harmless, change, "heat")
    assert_noticed(Net(lambda m: heat), harmless, change, "heat")


def test_a_configuration_that_is_passed_to_a_sub_module():
    class Inner(Net):
        def forward(self, x, config):
            return self.linear(x) * config.heat

    class Outer(Net):
        def forward(self, x):
            return self.read(self.norm(x), self.config)

    model = Outer(Inner(None), Record())
    assert_noticed(model, lambda: None, lambda: setattr(model.config, "heat", 3.0), "config")


def test_a_layer_is_swapped_for_one_that_reads_differently():
    for read in (lambda m: m.linear.in_features, lambda m: 1 + isinstance(m.linear, nn.Linear)):
        model = Net(read)
        assert_noticed(model, lambda: None, functools.partial(setattr, model, "linear", nn.Identity()), "linear")


def read_all(model):
    return model.config.heat * HEAT


@pytest.mark.parametrize("tool", [None, pickle, cloudpickle])
def test_a_copy_watches_its_own_configuration_and_the_globals(tool, monkeypatch):
    graph, x = gm.from_module(model := Net(read_all, Record()).eval(), torch.randn(3, 4)), torch.randn(5, 4)
    first, second = (pickle.loads(tool.dumps(graph)) if tool else copy.deepcopy(graph) for _ in range(2))
    expected, model.config.heat, first._model.config.heat = model(x), 3.0, 3.0
    assert_close(second(x), expected)
    with pytest.raises(Outdated, match=r"'config\.heat' has changed"):
        first(x)
    monkeypatch.setattr(HERE, "HEAT", 3.0)
    with pytest.raises(Outdated, match="'HEAT' has changed"):
        second(x)


def is_single(dtype):
    return dtype is torch.float32


def dtype_of(model):
    return model.linear.weight.dtype


def on_variable(model):
    dtype = model.linear.weight.dtype
    return 2 if dtype is torch.float32 else 3


def in_table(model):
    found = {"dtype": model.linear.weight.dtype}
    return 2 if found["dtype"] is not torch.float32 else 3


@pytest.mark.parametrize(
    "read", [on_variable, in_table, lambda m: 2 + is_single(dtype_of(m)), lambda m: 2 + (dtype_of(m) is torch.float32)]
)
def test_a_dtype_that_is_compared_with_is_follows_a_cast(read):
    with pytest.warns(UserWarning, match="with `is`"):
        graph = gm.from_module(model := Net(read).eval(), x := torch.randn(3, 4))
    assert_close(graph.float()(x.float()), model(x.float()))


def counting(model):
    table = OPTIONS
    table["unread"] += 1
    return OPTIONS["unread"] > 0


@pytest.mark.parametrize(
    ("read", "because"),
    [(lambda m: time.time() > 0, "the clock"), (lambda m: next(m.config), "an iterator"), (counting, "changes")],
)
def test_what_cannot_be_watched_stays_closed(read, because):
    with pytest.warns(UserWarning, match=because):
        gm.from_module(Net(read, itertools.repeat(2)), torch.randn(3, 4))


def test_a_compiled_graph_notices_too():
    graph = gm.from_module(model := Net(read_all, Record()).eval(), x := torch.randn(3, 4))
    compiled = torch.compile(graph, backend="eager")
    assert_close(compiled(x), model(x))
    model.config.heat = 3.0
    with pytest.raises(Outdated, match=r"'config\.heat' has changed"):
        compiled(x)
    model.config.heat = 2.0
    assert_close(compiled(x), model(x))
