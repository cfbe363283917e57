"""What an imported graph takes for granted of its model, and the error once that no longer holds."""

import types
from dataclasses import dataclass
from typing import Any, Self

from torch import nn

from graphmod import internals
from graphmod.errors import Outdated
from graphmod.importing.facts import Comparison, Fact, Unset, attribute  # noqa: F401  # Pickles name `Unset` here.
from graphmod.importing.source import is_hooked
from graphmod.ir.watch import Watch


class Local(tuple[Fact, ...]):
    """Facts of this process, such as a library's globals. A copy of the graph shares them, and a pickle has none."""

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Local, ()


@dataclass(frozen=True)
class Assumptions:
    """What the nodes between the modules took for granted. `path`s are only for messages."""

    opened: tuple[tuple[str, nn.Module], ...] = ()
    settings: tuple[tuple[str, nn.Module, str, Any], ...] = ()  # Opened sub-modules, by their parent and name.
    containers: tuple[tuple[str, nn.Module, tuple[str, ...]], ...] = ()
    facts: tuple[tuple[str, nn.Module | None, Fact], ...] = ()
    local: tuple[Fact, ...] = ()

    def change(self, watch: Watch | None = None) -> str | None:
        """What no longer holds. Otherwise `watch` will see when something may have changed."""
        for path, module in self.opened:
            if watch:
                watch.module(module)
                watch.settings(module, *[name for name in internals.HOOK_TABLES if vars(module)[name]])
            if is_hooked(module):
                return f"{path or 'the model'!r} has been given a hook, which its nodes would not call"
        for path, module, name, child in self.settings:
            if isinstance(child, nn.Module) and attribute(module, name) is not child:
                return f"{f'{path}.{name}'.lstrip('.')!r} has changed"
        for path, module, names in self.containers:
            if watch:
                watch.settings(module, internals.CHILDREN)
            if tuple(internals.children_of(module)) != names:
                return f"{path!r} has gained or lost a module"
        comparison = Comparison(watch)
        for path, value, fact in [*self.facts, *[("", fact.value, fact) for fact in self.local]]:
            if (changed := comparison.change(fact, value, path)) is not None:
                return f"{changed or 'something that it reads'!r} has changed"
        return None

    def check(self, watch: Watch) -> None:
        """Once `watch` sees a change, the graph is lowered, and this is checked, again."""
        if change := self.change(watch):
            raise outdated(change)


def outdated(change: str) -> Outdated:
    return Outdated(f"since the model was imported, {change}.\n  Call from_module again.")


class Vigil(types.ModuleType):
    """Checks assumptions for calls that are not lowered, as under `torch.compile`.

    It is a Python module because the compiler does not look into how one gets an attribute, but reads that again
    before each call of the compiled code.
    """

    def __init__(self, assumptions: Assumptions) -> None:
        super().__init__(__name__)
        self._assumptions, self._watch = assumptions, None

    def __getattr__(self, name: str) -> str | None:
        if name != "change":
            raise AttributeError(name)
        if self._watch and self._watch.holds():
            return None
        watch: Any = Watch()
        for module in {inner for _, outer in self._assumptions.opened for inner in outer.modules()}:
            if internals.children_of(module):
                watch.settings(module, internals.CHILDREN)
        change = self._assumptions.change(watch)
        self._watch = None if change else watch
        return change

    def __reduce__(self) -> tuple[Any, ...]:
        return Vigil, (Assumptions(),), {"_assumptions": self._assumptions}
