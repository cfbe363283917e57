"""Writes api.md from the public names' signatures and docstrings: python docs/reference.py"""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import graphmod as gm
from graphmod import layers, planner

SECTIONS = {
    "Declaring": "Input Node apply declare name_nodes Graph DataParallelTable from_module",
    "Planning": "plan Plan Hardware planner.partition",
    "Running": "parallelize ParallelModel Run verify unfused rowwise dimensions per_shard_statistics launch",
    "Seeing": "draw summary debug",
    "Keeping": "save load save_weights gather_state_dict save_checkpoint load_checkpoint",
    "Errors": "GraphError PlanError",
    "Table layers": " ".join(name for name in layers.__all__ if not name.endswith("Experts")),
    "Mixtures of experts": "Experts MixtureOfExperts",
}
# Users get these from a call, and do not make them.
_RETURNED = ("Node", "Plan", "ParallelModel", "Run", "GraphError", "PlanError")


def _signature(function: Any) -> str:
    """Without annotations, and with defaults as users would write them."""
    parts = [each for each in inspect.signature(function).parameters.values() if each.name not in ("self", "cls")]
    text = str(inspect.Signature([each.replace(annotation=each.empty) for each in parts]))
    return re.sub(r"<class '(torch\.optim)\.\w+\.(\w+)'>", r"\1.\2", text)


def _members(kind: type) -> Iterator[tuple[str, Any]]:
    """The documented methods and properties that graphmod gives it."""
    own = [base for base in reversed(kind.__mro__) if base.__module__.startswith("graphmod.")]
    for name, member in {name: member for base in own for name, member in vars(base).items()}.items():
        if not name.startswith("_") and isinstance(member, property | staticmethod | type(_members)):
            member = getattr(kind, name)
            if member.__doc__ and name != "forward":
                yield name, member


def entries() -> Iterator[tuple[str, str, str]]:
    """The section, the spelling and the docstring of each public thing."""
    for section, names in SECTIONS.items():
        for name in names.split():
            thing = planner.partition if name == "planner.partition" else getattr(gm, name)
            yield section, name + ("" if name in _RETURNED else _signature(thing)), inspect.getdoc(thing) or ""
            for attribute, member in _members(thing) if isinstance(thing, type) else ():
                call = "" if isinstance(member, property) else _signature(member)
                yield section, f"{name}.{attribute}{call}", inspect.getdoc(member) or ""


def _markdown(docstring: str) -> str:
    text = re.sub(r"^    (\w+): ", r"- `\1`: ", docstring, flags=re.MULTILINE)
    return re.sub(r"^(Args|Raises|Returns):$", r"\1:\n", text, flags=re.MULTILINE)


def page() -> str:
    lines, current = (
        [
            "# API reference",
            "",
            "Every name is under `import graphmod as gm`. `python docs/reference.py` writes this page.",
        ],
        None,
    )
    for section, spelling, docstring in entries():
        lines += ["", f"## {section}"] * (section != current)
        name, current = spelling.partition("(")[0], section
        level = "####" if "." in name and not name.startswith("planner") else "###"
        lines += ["", f"{level} `{name}`", *["", f"`{spelling}`"] * (spelling != name), "", _markdown(docstring)]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page())
