"""Builds the graphs that Lua nngraph ran, and compares results with Lua's. README.md describes the files."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

import graphmod as gm
from graphmod.distributed.sharded_tensor import whole_of

FOLDER = Path(__file__).parent / "cases"
CASES = sorted(path.stem for path in FOLDER.glob("*.json"))
TOLERANCE = 1e-9


@dataclass(frozen=True)
class Case:
    """A graph whose nodes are named by their ids. `inputs` and `grad_inputs` have one value for each input."""

    name: str
    graph: gm.Graph
    inputs: tuple[Any, ...]
    grad_output: Any
    output: Any
    grad_inputs: tuple[Any, ...]
    grad_params: dict[str, torch.Tensor]  # By the names in `graph.named_parameters()`.
    input_names: tuple[str, ...]
    batch_separable: bool


def read(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def flat(value):
    """The tensors of nested lists and tuples."""
    return [leaf for item in value for leaf in flat(item)] if isinstance(value, list | tuple) else [value]


def nested(function, value):
    """`value` with `function` applied to each tensor."""
    if isinstance(value, list | tuple):
        return type(value)(nested(function, item) for item in value)
    return function(value)


def _value(data):
    if isinstance(data, list):
        return [_value(item) for item in data]
    return torch.tensor(data["data"], dtype=torch.float64).reshape(data["shape"])


def _from_zero(index):
    return index - 1 if index > 0 else index


def _dim(dim, input_dims=None):
    """With `input_dims`, Lua counts within one sample, which is right with or without a batch if counted backwards."""
    return dim - 1 - input_dims if input_dims and dim > 0 else _from_zero(dim)


# From Lua's constructor arguments to graphmod's. Those of other layers need no change.
_ARGUMENTS = {
    "NarrowTable": lambda offset, *length: (_from_zero(offset), *length),
    "SelectTable": lambda index: (_from_zero(index),),
    "JoinTable": lambda *args: (_dim(*args),),
    "SplitTable": lambda *args: (_dim(*args),),
    "MixtureTable": lambda *dim: tuple(map(_from_zero, dim)),
    "Narrow": lambda dim, offset, *length: (_from_zero(dim), _from_zero(offset), *length),
    "Select": lambda dim, index: (_from_zero(dim), _from_zero(index)),
    "Concat": lambda dim: (_from_zero(dim),),
    "DepthConcat": lambda dim: (_from_zero(dim),),
    "Parallel": lambda in_dim, out_dim: (_from_zero(in_dim), _from_zero(out_dim)),
}
_SOFTMAXES = {"SoftMax": nn.Softmax, "LogSoftMax": nn.LogSoftmax}


class _Builder:
    def __init__(self, descriptions, devices):
        self.descriptions, self.devices, self.modules = descriptions, devices, {}

    def graph(self, description):
        inputs, nodes, splits = {}, {}, {}
        for node in description["nodes"]:
            key, parents = node["id"], [nodes[parent] for parent in node["inputs"]]
            if split := node.get("split"):
                if (parent := node["inputs"][0]) not in splits:
                    splits[parent] = parents[0].unpack(split["count"])
                nodes[key] = splits[parent][split["index"] - 1].annotate(key)
            elif parents:
                operand = parents[0] if len(parents) == 1 else parents
                nodes[key] = gm.apply(self.module(node["module"]), operand).annotate(key)
            else:
                inputs[key] = nodes[key] = gm.Input(name=key)
                if self.descriptions[node["module"]]["type"] != "Identity":
                    nodes[key] = inputs[key] >> self.module(node["module"])
        outputs = [nodes[key] for key in description["outputs"]]
        return gm.Graph([inputs[key] for key in description["inputs"]], outputs[0] if len(outputs) == 1 else outputs)

    def module(self, key):
        if key not in self.modules:
            description = self.descriptions[key]
            module = self._make(description)
            if description.get("data_parallel") and self.devices is not None:
                module = gm.DataParallelTable(module, self.devices)
            self.modules[key] = module
        return self.modules[key]

    def _make(self, description):
        kind, args = description["type"], description["args"]
        if kind == "gModule":
            return self._nested(description["graph"])
        if kind == "Linear":
            return self._linear(description)
        if kind in _SOFTMAXES:
            return _SOFTMAXES[kind](-1)
        args = _ARGUMENTS[kind](*args) if kind in _ARGUMENTS else args
        children = [self.module(child) for child in description.get("children", [])]
        return getattr(gm if kind in gm.__all__ else nn, kind)(*args, *children)

    def _nested(self, description):
        """Lua passes several inputs as one table, where a `Graph` takes an argument for each."""
        graph, count = self.graph(description), len(description["inputs"])
        if count == 1:
            return graph
        table = gm.Input(name="table")
        return gm.Graph(table, graph(*table.unpack(count)))

    def _linear(self, description):
        linear = nn.Linear(*description["args"], dtype=torch.float64)
        for name, _ in list(linear.named_parameters()):
            if "shares" in description:
                setattr(linear, name, getattr(self.module(description["shares"]), name))
            else:
                setattr(linear, name, nn.Parameter(_value(description[name])))
        return linear


def build(name, devices=None):
    """A case, on the CPU. With `devices`, the modules marked `data_parallel` get a `DataParallelTable` over them."""
    data = read(name)
    builder = _Builder(data["modules"], devices)
    graph, expected = builder.graph(data), data["expected"]
    paths = {parameter: path for path, parameter in graph.named_parameters()}
    grad_params = {
        paths[getattr(builder.modules[key], field)]: _value(grad)
        for key, grads in dict(expected["grad_params"]).items()
        for field, grad in grads.items()
    }

    def per_input(value):
        return (_value(value),) if len(data["inputs"]) == 1 else tuple(_value(value))

    return Case(
        name=name,
        graph=graph,
        inputs=per_input(data["input"]),
        grad_output=_value(data["grad_output"]),
        output=_value(expected["output"]),
        grad_inputs=per_input(expected["grad_input"]),
        grad_params=grad_params,
        input_names=tuple(data["inputs"]),
        batch_separable=data["batch_separable"],
    )


def assert_close(actual, expected):
    """The same nesting, shapes and dtypes, and the same numbers on whichever device."""
    assert nested(lambda _: None, actual) == nested(lambda _: None, expected)
    torch.testing.assert_close(nested(lambda tensor: tensor.detach().cpu(), actual), expected, rtol=0, atol=TOLERANCE)


def assert_parameter_grads(module, case):
    grads = {
        path: torch.zeros_like(each) if each.grad is None else each.grad for path, each in module.named_parameters()
    }
    grads = {path: grad.cpu() for path, grad in grads.items()}
    torch.testing.assert_close(whole_of(grads), case.grad_params, rtol=0, atol=TOLERANCE)


def assert_matches(runner, case):
    """Check `run` and `backward` of a graph or model against Lua, from zeroed gradients. Returns the run."""
    runner.zero_grad()
    run = runner.run(*case.inputs)
    assert_close(run.output, case.output)
    assert_close(run.backward(case.grad_output), case.grad_inputs)
    assert_parameter_grads(runner, case)
    return run


def assert_call_matches(module, case):
    """As `assert_matches`, through a plain call and autograd."""
    module.zero_grad()
    inputs = nested(lambda tensor: tensor.clone().requires_grad_(), case.inputs)
    output = module(*inputs)
    assert_close(output, case.output)
    pairs = zip(flat(output), flat(case.grad_output), strict=True)
    torch.autograd.backward(flat(output), [grad.to(tensor.device) for tensor, grad in pairs])
    assert_close(
        nested(lambda leaf: torch.zeros_like(leaf) if leaf.grad is None else leaf.grad, inputs), case.grad_inputs
    )
    assert_parameter_grads(module, case)
