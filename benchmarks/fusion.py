"""Forward plus backward of imported graphs, fused and not, against the hand-written models that they came from.

python -m benchmarks.fusion
python -m benchmarks.fusion --sizes
"""

import argparse
import copy
import statistics
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

import graphmod as gm
from benchmarks import workloads
from benchmarks.timing import hardware, in_turn, markdown, ratio, seconds

Case = tuple[str, nn.Module, torch.Tensor]


def towers(count: int, width: int, rows: int) -> Case:
    return f"`Towers({count}, {width})`, {rows} rows", workloads.Towers(count, width), torch.randn(rows, width)


def char_rnn(width: int, steps: int, rows: int) -> Case:
    ids = torch.randint(64, (rows, steps))
    return f"`CharRNN({width}, {steps})`, {rows} rows", workloads.CharRNN(width, steps), ids


def inception(width: int, side: int, rows: int) -> Case:
    images = torch.randn(rows, 3, side, side)
    return f"`inception({width})`, {rows} images of {side} by {side}", workloads.inception(width), images


MAIN = [(towers, 16, 64, 32), (char_rnn, 32, 50, 8), (inception, 4, 8, 4), (inception, 32, 32, 4)]
SIZES = [
    *[(towers, *sizes) for sizes in [(2, 64, 32), (4, 64, 32), (64, 16, 8), (16, 64, 1), (16, 64, 512), (8, 256, 64)]],
    *[(char_rnn, *sizes) for sizes in [(32, 5, 8), (8, 100, 2), (128, 50, 50), (512, 20, 16)]],
]


def stepper(model: nn.Module, x: torch.Tensor) -> Callable[[], list[torch.Tensor]]:
    weights = list(model.parameters())

    def step() -> list[torch.Tensor]:
        for weight in weights:
            weight.grad = None
        model(x).square().mean().backward()
        return weights

    return step


def measure(title: str, net: nn.Module, x: torch.Tensor, rounds: int) -> list[str]:
    graph = gm.from_module(copy.deepcopy(net), (x,))
    rivals = {"by hand": stepper(net, x), "unfused": gm.unfused()(stepper(graph, x)), "fused": stepper(graph, x)}
    expected, *others = ([weight.grad for weight in rival()] for rival in rivals.values())
    for found in others:
        error = nn.utils.get_total_norm([one - other for one, other in zip(found, expected, strict=True)])
        if not error <= 1e-2 * nn.utils.get_total_norm(expected):
            raise SystemExit(f"{title}: the gradients differ from the hand-written model's")
    devices = [str(x.device)]
    repeats = max(1, round(0.02 / seconds(rivals["by hand"], 2, devices)))
    times = in_turn({name: partial(seconds, rival, repeats, devices) for name, rival in rivals.items()}, rounds)
    by_hand = times.pop("by hand")
    return [title, f"{statistics.median(by_hand) * 1e3:.3g} ms", *[ratio(each, by_hand) for each in times.values()]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", action="store_true", help="other sizes of the same models")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=31)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    rows = []
    for make, *sizes in SIZES if options.sizes else MAIN:
        title, net, x = make(*sizes)
        rows.append(measure(title, net.to(options.device), x.to(options.device), options.rounds))
    print(hardware([options.device]))
    print(markdown(("Model", "By hand", "Graph, unfused", "Graph"), rows))


if __name__ == "__main__":
    main()
