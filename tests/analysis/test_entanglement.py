import threading
import types

import pytest
from torch import nn

from graphmod.ir.lowering import Lowering
from graphmod.tracing.entanglement import entangled

NOTES = {}


class Writer(nn.Module):
    def __init__(self, store):
        super().__init__()
        self.store = store

    def forward(self, x):
        self.store["seen"] = x
        return x + 1


class Reader(nn.Module):
    def __init__(self, cache):
        super().__init__()
        self.cache = cache

    def forward(self, x):
        return x + self.cache["seen"]


class Counter(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def groups(*modules):
    lowering = Lowering()
    lowering.call(nn.Sequential(*modules), (lowering.input("x"),), {})
    return [[step.origin.name for step in group] for group in entangled(lowering.lowered.steps)]


def test_a_writer_and_a_reader_of_one_container_are_entangled():
    one, other = {}, {}
    assert groups(Writer(one), Writer(other), nn.ReLU(), Reader(one), Reader({})) == [["0", "3"]]


def test_a_module_with_state_is_entangled_with_its_own_other_calls():
    counter = Counter()
    assert groups(counter, Counter(), counter) == [["0", "2"]]


def test_state_in_a_global_a_closure_or_an_object_entangles():
    total, box = 0, types.SimpleNamespace()

    def add(x):
        nonlocal total
        total = x
        return x

    def keep(x):
        box.kept = x
        return x

    def note(x):
        NOTES["x"] = x
        return x

    readers = [lambda x: x + total, lambda x: x + box.kept, lambda x: x + NOTES["x"]]
    assert groups(*map(Calls, [add, keep, note, *readers])) == [["0", "3"], ["1", "4"], ["2", "5"]]


@pytest.mark.parametrize("kind", ["log", "settings", "barrier"])
def test_what_is_only_written_or_only_read_entangles_nothing(kind):
    log, settings, barrier = [], {"scale": 2}, threading.Barrier(2)
    function = {
        "log": lambda x: log.append(x.shape) or x,
        "settings": lambda x: x * settings["scale"],
        "barrier": lambda x: x + 0 * barrier.wait(),
    }[kind]
    assert groups(Calls(function), Calls(function)) == []
