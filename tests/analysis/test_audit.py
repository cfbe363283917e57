"""Settled code runs with no guard, so whatever can change its mind must fail the entry check or leave it watched."""

import collections
import dataclasses
import enum
import functools
import operator
import os
import sys
import threading
import time
import types

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import graphmod as gm
from benchmarks import workloads
from tests.recipes import examples
from tests.support import Function, assert_close, assert_same_call, assert_wholly_split, parallel_pair
from tests.sweeps import LONG

pytestmark = pytest.mark.usefixtures("float64")


def watched(model):
    return [line for line in model.code.splitlines() if "is watched" in line]


@pytest.mark.parametrize("name", ["gpt", "resnet", "transformer", "weight norm"])
def test_ordinary_models_are_settled(name, workers):
    net, x = {
        "gpt": lambda: (workloads.GPT(12, 1, 2, words=9), torch.randint(9, (4, 3))),
        "resnet": lambda: (workloads.Bottleneck(4, 2, 2), torch.randn(4, 4, 4, 4)),
        "transformer": lambda: (
            Function(lambda self, x: self.layer(x) * 2, layer=nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)),
            torch.randn(4, 3, 4),
        ),
        "weight norm": lambda: (nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), torch.randn(4, 4)),
    }[name]()
    model = gm.parallelize(net, devices=workers(2), strategy="data")
    model(x), model(x)
    assert_wholly_split(model, 2)
    assert not watched(model)


def test_the_code_says_why_a_node_is_watched(workers):
    model, _ = parallel_pair(Function(lambda x: x * float(os.environ.get("SCALE", 1))), workers(2))
    model(torch.randn(4, 3))
    assert "is watched, because it refers to os._Environ" in watched(model)[0]


# A switch is `(read, flip)`. Each link hides one behind another kind of reference.


def closure_cell():
    on = False

    def flip():
        nonlocal on
        on = not on

    return lambda: on, flip


def global_variable():
    scope = {"on": False, "__name__": "users_module"}
    return eval("lambda: on", scope), lambda: scope.update(on=not scope["on"])


def global_that_hides_a_builtin():
    scope = {"__name__": "users_module"}
    return eval("lambda: abs(0) > 0", scope), lambda: scope.pop("abs", None) or scope.update(abs=lambda _: 1)


def attribute_of(make):
    def switch():
        holder = make()
        holder.on = False
        return lambda: holder.on, lambda: setattr(holder, "on", not holder.on)

    return switch


def entry_of(make):
    def switch():
        holder = make()
        return lambda: holder[0], lambda: operator.setitem(holder, 0, not holder[0])

    return switch


def membership():
    holder = set()
    return lambda: 1 in holder, lambda: holder.symmetric_difference_update({1})


def new_attribute():
    holder = Plain()
    return lambda: hasattr(holder, "on"), lambda: vars(holder).pop("on", None) or setattr(holder, "on", 1)


def computed_name():
    kind, name = type("Kind", (), {"on": False}), "o"
    return lambda: getattr(kind, name + "n"), lambda: setattr(kind, "on", not kind.on)


def replaced_method():
    kind = type("Kind", (), {"on": lambda self: False})
    holder = kind()
    methods = [kind.on, lambda self: True]
    return lambda: holder.on(), lambda: setattr(kind, "on", methods[not holder.on()])


def changed_class():
    kinds = [type("Kind", (), {"on": value}) for value in (False, True)]
    holder = kinds[0]()
    return lambda: holder.on, lambda: setattr(holder, "__class__", kinds[not holder.on])


def replaced_code():
    def read():
        return False

    codes = [read.__code__, (lambda: True).__code__]
    return read, lambda: setattr(read, "__code__", codes[not read()])


def replaced_default():
    def read(on=False):
        return on

    return read, lambda: setattr(read, "__defaults__", (not read(),))


def environment():
    os.environ.pop("GRAPHMOD_SWITCH", None)
    return (
        lambda: "GRAPHMOD_SWITCH" in os.environ,
        lambda: os.environ.pop("GRAPHMOD_SWITCH", None) or os.environ.update(GRAPHMOD_SWITCH="1"),
    )


def interpreter_setting():
    first = sys.getrecursionlimit()
    return lambda: sys.getrecursionlimit() % 2 != first % 2, lambda: sys.setrecursionlimit(sys.getrecursionlimit() ^ 1)


def pytorch_setting():
    torch.set_warn_always(False)
    return lambda: torch.is_warn_always_enabled(), lambda: torch.set_warn_always(not torch.is_warn_always_enabled())


def backend_setting():
    cudnn = torch.backends.cudnn
    cudnn.benchmark = False
    return lambda: torch.backends.cudnn.benchmark, lambda: setattr(cudnn, "benchmark", not cudnn.benchmark)


def clock():
    deadline = [time.monotonic() + 1e6]
    now = functools.partial(time.monotonic)
    return lambda: now() > deadline[0], lambda: operator.setitem(deadline, 0, -deadline[0])


def shape_of_a_tensor():
    tensor = torch.zeros(1)
    return lambda: len(tensor) > 1, lambda: tensor.resize_(3 - len(tensor))


def attribute_of_a_tensor():
    tensor = torch.zeros(1)
    return lambda: getattr(tensor, "on", False), lambda: setattr(tensor, "on", not getattr(tensor, "on", False))


def layers_mode():
    layer = nn.Identity().eval()
    return lambda: layer.training, lambda: layer.train(not layer.training)


def list_in_a_layer():
    layers = nn.ModuleList()
    return lambda: len(layers) > 0, lambda: layers.pop(0) if len(layers) else layers.append(nn.Identity())


def attribute_of_a_layers_class():
    nn.Softsign.on = False
    layer = nn.Softsign()
    return lambda: layer.on, lambda: setattr(nn.Softsign, "on", not layer.on)


def attribute_of_an_enum():
    member = enum.Enum("Kind", "ONE").ONE
    member.on = False
    return lambda: member.on, lambda: setattr(member, "on", not member.on)


def order_of_a_dict():
    holder = collections.OrderedDict(a=0, b=0)
    return lambda: next(iter(holder)) == "b", lambda: holder.move_to_end(next(iter(holder)))


class Plain:
    pass


class Slotted:
    __slots__ = ("on",)


class PartlySlotted(Plain):
    __slots__ = ("on",)


@dataclasses.dataclass
class Settings:
    on: bool = False


class Table(dict):
    pass


SWITCHES = {
    **{each.__name__: each for each in (closure_cell, global_variable, global_that_hides_a_builtin, membership)},
    **{each.__name__: each for each in (new_attribute, computed_name, replaced_method, changed_class, replaced_code)},
    **{each.__name__: each for each in (replaced_default, environment, interpreter_setting, pytorch_setting, clock)},
    **{each.__name__: each for each in (backend_setting, shape_of_a_tensor, attribute_of_a_tensor, layers_mode)},
    **{each.__name__: each for each in (list_in_a_layer, attribute_of_a_layers_class, attribute_of_an_enum)},
    "order_of_a_dict": order_of_a_dict,
    "object": attribute_of(Plain),
    "slots": attribute_of(Slotted),
    "slots beside a dict": attribute_of(PartlySlotted),
    "dataclass": attribute_of(Settings),
    "namespace": attribute_of(types.SimpleNamespace),
    "class": attribute_of(lambda: type("Kind", (), {})),
    "Python module": attribute_of(lambda: types.ModuleType("settings")),
    "function": attribute_of(lambda: lambda: None),
    "partial": attribute_of(lambda: functools.partial(abs)),
    "layer": attribute_of(nn.Identity),
    "named tuple's subclass": attribute_of(lambda: type("Kind", (tuple,), {})()),
    "list": entry_of(lambda: [False]),
    "long list": entry_of(lambda: [False] * 1000),
    "dict": entry_of(lambda: {0: False}),
    "dict's subclass": entry_of(lambda: Table({0: False})),
    "deque": entry_of(lambda: collections.deque([False])),
    "bytes": entry_of(lambda: bytearray(1)),
    "array": entry_of(lambda: numpy.zeros(1, dtype=bool)),
    "tensor": entry_of(lambda: torch.zeros(1, dtype=torch.bool)),
    "event": lambda: ((event := threading.Event()).is_set, lambda: event.clear() if event.is_set() else event.set()),
}


def in_a_property(read):
    holder = type("Kind", (), {"on": property(lambda self: read())})()
    return lambda: holder.on


def in_an_operator(read):
    holder = type("Kind", (), {"__bool__": lambda self: bool(read())})()
    return lambda: bool(holder)


def in_a_fallback(read):
    holder = type(
        "Kind", (), {"__getattr__": lambda self, name: read() if name == "on" else object.__getattribute__(self, name)}
    )()
    return lambda: holder.on


def in_a_descriptor(read):
    holder = type("Kind", (), {"on": type("Getter", (), {"__get__": lambda *_: read()})()})()
    return lambda: holder.on


def in_a_base_class(read):
    holder = type("Kind", (type("Base", (), {"on": staticmethod(read)}),), {})()
    return lambda: holder.on()


def in_a_metaclass(read):
    kind = type("Meta", (type,), {"on": property(lambda cls: read())})("Kind", (), {})
    return lambda: kind.on


def in_a_constructor(read):
    kind = type("Kind", (), {"__new__": lambda cls: read()})
    return lambda: kind()


def in_a_constructor_by_type(read):
    holder = object.__new__(type("Kind", (), {"__new__": lambda cls: read()}))
    return lambda: type(holder)()


def in_a_text(read):
    holder = type("Kind", (), {"__repr__": lambda self: "on" if read() else "off"})()
    return lambda: f"{holder!r}" == "on"


def in_a_hook(read):
    layer = nn.Identity()
    layer.register_forward_hook(lambda *_: bool(read()))
    return lambda: layer(None)


LINKS = {
    **{each.__name__: each for each in (in_a_property, in_an_operator, in_a_fallback, in_a_descriptor, in_a_hook)},
    **{each.__name__: each for each in (in_a_base_class, in_a_metaclass, in_a_constructor, in_a_text)},
    "in_a_constructor_by_type": in_a_constructor_by_type,
    "partial": functools.partial,
    "default": lambda read: lambda inner=read: inner(),
    "tuple": lambda read: (lambda held: lambda: held[0][0]())(([read],)),
    "key": lambda read: (lambda held: lambda: next(iter(held))())({read: 0}),
    "generator": lambda read: lambda: any(read() for _ in range(1)),
    "bound method": lambda read: types.MethodType(lambda inner: inner(), read),
    "method of a list": lambda read: (lambda get: lambda: get(0)())([read].__getitem__),
}


def check_switch(switch, links):
    read, flip = SWITCHES[switch]()
    for link in links:
        read = LINKS[link](read)
    net = nn.Sequential(nn.Tanh(), Function(lambda x: x.flip(0) if read() else x.flip(1)))
    model, x = gm.parallelize(net, devices=["cpu", "cpu"], strategy="data"), torch.randn(6, 3)
    try:
        for flips in (False, False, True, False, True):
            if flips:
                flip()
            assert_close(model(x), net(x))
    finally:
        if read():
            flip()


@pytest.mark.parametrize("switch", SWITCHES)
def test_a_switch_is_obeyed_wherever_it_is_kept(switch):
    check_switch(switch, [])


@pytest.mark.parametrize("link", LINKS)
def test_a_switch_is_obeyed_however_it_is_reached(link):
    check_switch("environment", [link]), check_switch("list", [link])


@examples(60 if LONG else 20)
@given(switch=st.sampled_from(sorted(SWITCHES)), links=st.lists(st.sampled_from(sorted(LINKS)), min_size=2, max_size=5))
def test_any_switch_is_obeyed_through_any_references(switch, links):
    check_switch(switch, links)


def test_a_layers_replaced_forward_is_noticed(workers, monkeypatch):
    model, twin = parallel_pair(nn.Sequential(Function(lambda self, x: self.act(x), act=nn.Softsign())), workers(2))
    for _ in range(2):
        assert_same_call(model, twin, torch.randn(6, 3))
    monkeypatch.setattr(nn.Softsign, "forward", lambda self, x: x.softmax(0))
    assert_same_call(model, twin, torch.randn(6, 3))


def test_an_object_among_the_inputs_may_change_between_calls(workers):
    net, settings = Function(lambda x, given: x.flip(0) if given.on else x.flip(1)), Plain()
    model, x = gm.parallelize(net, devices=workers(2), strategy="data"), torch.randn(6, 3)
    for settings.on in (False, False, False, True):
        assert_close(model(x, settings), net(x, settings))


@pytest.mark.parametrize("equal", [1.0, torch.tensor(1.0, requires_grad=True)])
def test_a_setting_that_becomes_an_equal_value_of_another_type_is_noticed(equal, workers):
    layer = Function(lambda self, x: (x > 0) * self.factor, factor=1)
    table, x = gm.DataParallelTable(layer, workers(2)), torch.randn(4, 3)
    for _ in range(3):
        table(x)
    layer.factor = equal
    found, expected = table(x), layer(x)
    assert (found.dtype, found.requires_grad) == (expected.dtype, expected.requires_grad)


def test_children_that_swap_their_keys_are_noticed(workers):
    parts = nn.ModuleDict({"a": nn.Tanh(), "b": nn.Sigmoid()})
    layer = Function(lambda self, x: self.parts["a"](x) - self.parts["b"](x), parts=parts)
    table, x = gm.DataParallelTable(layer, workers(2)), torch.randn(4, 3)
    for _ in range(3):
        table(x)
    first, second = parts.pop("a"), parts.pop("b")
    parts.update([("b", first), ("a", second)])
    assert_close(table(x), layer(x))
