"""Forward plus backward: a graph against the same model by hand, and over several devices against `nn.DataParallel`.

python -m benchmarks.speed
python -m benchmarks.speed --devices cuda:0 cuda:1
"""

import argparse
import copy
import importlib.util
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

import graphmod as gm
from benchmarks import workloads
from benchmarks.timing import compare, hardware


def symbolic_models(three: workloads.ThreeInputs, chain: nn.Sequential) -> list[nn.Module]:
    from pytorch_symbolic import Input, SymbolicModel, useful_layers

    def join(first: Any, second: Any) -> Any:
        return first(useful_layers.ConcatLayer(1), second)

    a, b, c = Input((20,)), Input((10,)), Input((10,))
    output = join(join(a(three.trunk), b)(three.left), join(b, c)(three.right))
    node = x = Input((16,))
    for layer in chain:
        node = node(layer)
    return [SymbolicModel([a, b, c], output), SymbolicModel(x, node)]


def keras_models(three: workloads.ThreeInputs, chain: nn.Sequential) -> list[nn.Module]:
    os.environ["KERAS_BACKEND"] = "torch"
    from keras import Input, Model, layers

    a, b, c = Input((20,)), Input((10,)), Input((10,))
    left = layers.Dense(5)(layers.Concatenate()([layers.Dense(10)(layers.Dense(10)(a)), b]))
    right = layers.Dense(5)(layers.Concatenate()([b, c]))
    node = x = Input((16,))
    for layer in chain:
        node = (layers.Dense(16) if isinstance(layer, nn.Linear) else layers.ReLU())(node)
    joined = Model([a, b, c], layers.Concatenate()([left, right]))
    return [lambda *inputs: joined(list(inputs)), Model(x, node)]


def one_device(device: str, rounds: int) -> None:
    three, chain = workloads.ThreeInputs(), workloads.chain()
    models = {
        "by hand": [three, chain],
        "graphmod": [workloads.three_inputs_graph(three), workloads.as_graph(chain, 16)],
    }
    for name, build in (("keras", keras_models), ("pytorch_symbolic", symbolic_models)):
        if importlib.util.find_spec(name):
            models[name] = build(copy.deepcopy(three), copy.deepcopy(chain))
    for place, (title, widths) in enumerate((("ThreeInputs", (20, 10, 10)), ("chain", (16,)))):
        inputs = [torch.randn(4, width, device=device) for width in widths]

        def forward_backward(model: Any, inputs: list[torch.Tensor] = inputs) -> Callable[[], None]:
            model = model.to(device) if isinstance(model, nn.Module) else model
            return lambda: model(*inputs).sum().backward()

        compare(title, {name: forward_backward(pair[place]) for name, pair in models.items()}, rounds, [device])


def several_devices(devices: list[str], rows: int, rounds: int) -> None:
    for title, module, shape, classes in (
        ("conv_net", workloads.conv_net(), (3, 32, 32), 10),
        ("wide_output", workloads.wide_output(), (128,), 4000),
    ):
        batch = rows * len(devices) * (1 if title == "conv_net" else 32)
        x, target = torch.randn(batch, *shape, device=devices[0]), torch.randint(classes, (batch,), device=devices[0])
        model = gm.parallelize(
            copy.deepcopy(module), (x,), devices=devices, strategy="data", loss=nn.CrossEntropyLoss()
        )

        def plain(module: nn.Module, x: torch.Tensor = x, target: torch.Tensor = target) -> Callable[[], None]:
            return lambda: functional.cross_entropy(module(x), target).backward()

        rivals = {
            "one device": plain(module.to(devices[0])),
            "graphmod": lambda model=model, x=x, target=target: model.step(x, target=target),
        }
        if "cpu" not in devices and len(set(devices)) == len(devices):
            rivals["nn.DataParallel"] = plain(nn.DataParallel(copy.deepcopy(module), devices))
        compare(f"{title}, batch {batch}, on {', '.join(devices)}", rivals, rounds, devices)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--devices", nargs="+", default=["cpu"], help="with several, also time data parallelism")
    parser.add_argument("--rows", type=int, default=32, help="images for each device")
    parser.add_argument("--rounds", type=int, default=101)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # The chain's gradients vanish, and denormal arithmetic would be all that is timed.
    print(hardware(options.devices), "\nTime, and its ratio to the first row: median (quartiles)")
    one_device(options.devices[0], options.rounds)
    if len(options.devices) > 1:
        several_devices(options.devices, options.rows, max(3, options.rounds // 5))


if __name__ == "__main__":
    main()
