"""The command's arguments."""

import argparse
import re
from importlib import metadata
from typing import Any, cast

import torch
from torch import nn

from graphmod.parallel.options import PRECISIONS, STRATEGIES
from graphmod.planner.schedule import SCHEDULES

_SOURCE = "a file from gm.save, a plan's .json, or file.py:name for a module or a function that returns one"
_UNITS = {"": 1} | {
    f"{letter}{i}": (1024 if i else 1000) ** (n + 1) for n, letter in enumerate("kmgt") for i in ("", "i")
}


def _whole(text: str, least: int = 1) -> int:
    if not re.fullmatch(r"[0-9]+", text) or int(text) < least:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least {least}, received {text!r}")
    return int(text)


def _bytes(text: str) -> int:
    found = re.fullmatch(r"([0-9]+\.?[0-9]*(?:e[0-9]{1,2})?) ?([kmgt]i?|)b?", text.lower())
    if not found or not 1 <= (size := float(found[1]) * _UNITS[found[2]]) < 2**63:
        raise argparse.ArgumentTypeError(f"expected a size such as 16GiB or 500MB, received {text!r}")
    return int(size)


def _devices(text: str) -> int | str | list[str]:
    return _whole(text) if text.lstrip("-").isdigit() else text if text == "auto" else text.replace(" ", "").split(",")


def _mesh(text: str) -> dict[str, int]:
    axes = [axis.partition("=") for axis in text.replace(" ", "").split(",")]
    if not all(sign for _, sign, _ in axes) or len({name for name, _, _ in axes}) < len(axes):
        raise argparse.ArgumentTypeError(f"expected axes such as pipeline=2,shard=4,tensor=8, received {text!r}")
    return {name: _whole(size) for name, _, size in axes}


def _shape(text: str) -> tuple[tuple[int, ...], torch.dtype]:
    sizes, _, name = text.partition(":")
    dtype = getattr(torch, name or "float32", None)
    if not re.fullmatch(r"[0-9]+([x,][0-9]+)*", sizes) or not isinstance(dtype, torch.dtype):
        raise argparse.ArgumentTypeError(f"expected a shape such as 32x3x224x224 or 8x128:int64, received {text!r}")
    return tuple(map(int, re.split("[x,]", sizes))), dtype


def _loss(name: str) -> nn.Module:
    if not name.endswith("Loss") or not hasattr(nn, name):
        raise argparse.ArgumentTypeError(f"expected a loss of torch.nn, such as CrossEntropyLoss, received {name!r}")
    return getattr(nn, name)()


def _optimizer(name: str) -> Any:
    kind = getattr(torch.optim, name, None)
    if name.lower() != "none" and not (isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)):
        raise argparse.ArgumentTypeError(f"expected a class of torch.optim, such as SGD, or none; received {name!r}")
    return kind


def _precision(name: str) -> torch.dtype:
    if (dtype := getattr(torch, name, None)) not in PRECISIONS:
        raise argparse.ArgumentTypeError(f"expected bfloat16, float16 or float32, received {name!r}")
    return cast(torch.dtype, dtype)


def _add_command(commands: Any, name: str, purpose: str) -> argparse.ArgumentParser:
    """Planning options that are not given stay out of the result."""
    command = commands.add_parser(name, help=purpose, description=f"{purpose.capitalize()}.", allow_abbrev=False)
    command.add_argument("source", help=_SOURCE)
    command.add_argument(
        "--custom", action="append", default=[], metavar="FILE.py", help="defines classes that a saved graph needs"
    )
    example = command.add_argument_group("example").add_mutually_exclusive_group()
    example.add_argument("--batch", type=_whole, metavar="ROWS", help="use the declared shapes, with this many rows")
    example.add_argument(
        "--input", type=_shape, action="append", metavar="SHAPE", help="once for each input: 32x784, 8x128:int64"
    )
    example.add_argument("--example", metavar="FILE.py:NAME", help="a tuple of inputs, or a function that returns one")
    planning = command.add_argument_group("planning", argument_default=argparse.SUPPRESS)
    planning.add_argument("--devices", type=_devices, help="auto, cuda:0,cuda:1, or a number that need not be here")
    planning.add_argument("--machines", type=_whole, help="that a number of devices is spread over")
    planning.add_argument("--ranks", action="store_true", help="give each of a number of devices its own process")
    planning.add_argument("--strategy", choices=STRATEGIES)
    planning.add_argument("--schedule", choices=SCHEDULES, help="of a pipeline")
    planning.add_argument("--mesh", type=_mesh, help="sizes of axes: pipeline=2,shard=4,tensor=8")
    planning.add_argument("--memory", type=_bytes, help="of each device: 16GiB")
    planning.add_argument("--microbatches", type=_whole)
    planning.add_argument("--loss", type=_loss, help="of torch.nn: CrossEntropyLoss")
    planning.add_argument("--optimizer", type=_optimizer, help="of torch.optim, or none for inference (default: Adam)")
    planning.add_argument("--autocast", type=_precision, help="the dtype that steps will run in: bfloat16")
    return command


def parser() -> argparse.ArgumentParser:
    main = argparse.ArgumentParser("graphmod", description="Draw, list or plan a graph. A .py file is run to find it.")
    main.add_argument("--version", action="version", version=f"graphmod {metadata.version('graphmod')}")
    commands = main.add_subparsers(dest="command", required=True)

    draw = _add_command(commands, "draw", "draw a graph, its plan, or a run of an example")
    draw.add_argument("path", nargs="?", help="ends in .svg, .png, .pdf, .dot or .html (default: NAME.svg, if new)")
    draw.add_argument("-o", "--output", help="the same as path")
    draw.add_argument("--view", choices=["forward", "backward", "both", "timeline"], default="forward")
    draw.add_argument(
        "--style", choices=["detailed", "compact"], default="detailed", help="compact is for a figure in a paper"
    )
    draw.add_argument(
        "--direction", choices=["down", "right", "up"], default="down", help="where the forward pass goes"
    )
    draw.add_argument("--no-fold", dest="fold", action="store_false", help="draw every copy of a repeated block")
    summary = _add_command(commands, "summary", "list nodes, shapes, parameters and devices")
    for command in (draw, summary):
        command.add_argument("--depth", type=lambda text: _whole(text, 0), help="levels of boxes to open")

    plan = _add_command(commands, "plan", "show where each node would run, and at what cost")
    plan.add_argument("--json", action="store_true", help="print the plan's JSON")
    plan.add_argument("-o", "--output", metavar="FILE.json", help="write the plan's JSON too")
    return main
