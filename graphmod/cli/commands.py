"""`graphmod draw`, `graphmod summary` and `graphmod plan`."""

import os
import sys
import traceback
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from graphmod.cli import arguments, sources
from graphmod.cli.sources import Mistake, ScriptError
from graphmod.diagrams import draw, rendering, summary
from graphmod.diagrams.subjects import Subject, plan_of
from graphmod.graph.graph import Graph
from graphmod.importing import from_module
from graphmod.ir.structure import Declared
from graphmod.parallel.model import ParallelModel
from graphmod.parallel.planning import plan
from graphmod.planner.hardware import Hardware
from graphmod.planner.plan import Plan
from graphmod.tables import map_type
from graphmod.tracing.shapes import concrete, spec_of_input

_PLANNING = (
    *("devices", "machines", "ranks", "strategy", "mesh", "schedule"),
    *("memory", "microbatches", "loss", "optimizer", "autocast"),
)


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 for a failure. Arguments that make no sense exit with 2."""
    parser = arguments.parser()
    options, extra = parser.parse_known_args(argv)
    if options.command == "draw" and options.path is None and extra and not extra[0].startswith("-"):
        options.path = extra.pop(0)  # argparse cannot take an optional positional after an option.
    if extra:
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
    try:
        text = {"draw": _draw, "summary": _summary, "plan": _plan}[options.command](options)
    except ScriptError as error:
        traceback.print_exception(error.__cause__)
        print(f"graphmod: {error}", file=sys.stderr)
        return 1
    except (Mistake, ValueError, TypeError, LookupError, OSError, RuntimeError) as error:
        print(f"graphmod: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return 1
    _show(text)
    return 0


def _show(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _draw(options: Namespace) -> str:
    if options.path is not None and options.output is not None:
        raise Mistake("give the diagram's path once, with or without -o.")
    given = options.output if options.path is None else options.path
    path = Path(f"{sources.name_of(options.source)}.svg" if given is None else given)
    if given is None and path.exists():
        raise Mistake(f"{str(path)!r} exists. To replace it, say so: -o {path}")
    rendering.format_of(path)
    subject, planned = _prepare(options, needs_plan=options.view == "timeline")
    look = {"style": options.style, "direction": options.direction}
    draw(subject, path, view=options.view, depth=options.depth, fold=options.fold, plan=planned, **look)
    return str(path)


def _summary(options: Namespace) -> str:
    subject, planned = _prepare(options, needs_plan=False)
    return summary(subject, depth=options.depth, plan=planned)


def _plan(options: Namespace) -> str:
    path = None if options.output is None else Path(options.output)
    if path and path.suffix.lower() != ".json":
        raise Mistake(
            f"a plan is written to a .json file, not to {options.output!r}. For a picture, use graphmod draw."
        )
    if path and not path.parent.is_dir():
        raise Mistake(f"the folder {str(path.parent)!r} does not exist.")
    subject, planned = _prepare(options, needs_plan=True)
    if (planned := planned or plan_of(subject)) is None:
        raise Mistake(f"{options.source} is a run without a plan. Give the graph.")
    if path:
        rendering.write(path, planned.to_json().encode())
    return planned.to_json() if options.json else str(planned)


def _prepare(options: Namespace, *, needs_plan: bool) -> tuple[Subject, Plan | None]:
    """The subject, and a new plan for it if one is asked for. Otherwise an example is run."""
    subject = sources.read_subject(options.source, options.custom)
    settings = {name: getattr(options, name) for name in _PLANNING if name in options}
    has_example = options.batch or options.input or options.example
    if not isinstance(subject, nn.Module):
        if settings or has_example:
            raise Mistake(f"{options.source} is a {type(subject).__name__}, which takes no example or planning option.")
        return subject, None
    plans = bool(settings) or (needs_plan and (bool(has_example) or plan_of(subject) is None))
    module = subject.module if plans and isinstance(subject, ParallelModel) else subject
    example = _example(options, module, real=not plans)
    if example is not None and not isinstance(module, Graph | ParallelModel):
        module = from_module(module, _real(example))
    if plans:
        return module, plan(module, example, **_with_hardware(settings))
    if example is None:
        return module, None
    assert isinstance(module, Graph | ParallelModel)
    run = module.run(*example)
    if options.command == "draw":
        run.backward(map_type(torch.Tensor, torch.ones_like, run.output))
    return run, None


def _with_hardware(settings: dict[str, Any]) -> dict[str, Any]:
    layout = {name: settings.pop(name) for name in ("machines", "ranks") if name in settings}
    if isinstance(settings.get("devices"), int):
        settings["hardware"] = Hardware(devices=settings.pop("devices"), **layout)
    elif layout:
        raise Mistake(f"--{next(iter(layout))} goes with a number of devices, such as --devices 16.")
    return settings


def _example(options: Namespace, module: nn.Module, *, real: bool) -> tuple[Any, ...] | None:
    """A plan needs only shapes."""
    if options.example:
        given = sources.read_value(options.example)
        return given if isinstance(given, tuple) else (given,)
    forms = options.input or (options.batch and _declared(module, options.batch))
    if not forms:
        return None
    blanks = tuple(torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in forms)
    return _real(blanks) if real else blanks


def _real(example: tuple[Any, ...]) -> tuple[Any, ...]:
    """Blanks become noise, the same every time, or zeros, which are valid indices."""
    generator = torch.Generator().manual_seed(0)

    def fill(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_meta:
            return tensor
        if not tensor.is_floating_point() and not tensor.is_complex():
            return torch.zeros(tensor.shape, dtype=tensor.dtype)
        return torch.randn(tensor.shape, dtype=tensor.dtype, generator=generator)

    return map_type(torch.Tensor, fill, example)


def _declared(module: nn.Module, rows: int) -> list[tuple[Sequence[int], torch.dtype]]:
    graph = module.module if isinstance(module, ParallelModel) else module
    targets = [entry.target for entry in graph._inputs()] if isinstance(graph, Graph) else []
    specs = [spec for each in targets if isinstance(each, Declared) and (spec := spec_of_input(each))]
    if not specs or len(specs) < len(targets):
        raise Mistake("--batch needs inputs with declared shapes. Use --input, once for each.")
    floats = [weight.dtype for weight in module.parameters() if weight.is_floating_point()]
    return [(concrete(spec, rows), floats[0] if spec.assumed and floats else spec.dtype) for spec in specs]
