"""Finding what the command is about: in a saved graph, a plan's JSON, or a Python file."""

import contextlib
import difflib
import functools
import importlib.util
import inspect
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from graphmod.diagrams.subjects import Subject
from graphmod.planner.plan import Plan
from graphmod.storage import load
from graphmod.storage.names import own_name


class Mistake(Exception):
    """In the command line. It is shown without a traceback."""


class ScriptError(Exception):
    """The user's own code raised its cause."""


def name_of(source: str) -> str:
    return source.rpartition(":")[2] if _is_script(source) else _file(source).stem


def read_subject(source: str, custom: Sequence[str]) -> Subject:
    if _is_script(source):
        if not isinstance(found := read_value(source), Subject):
            raise Mistake(f"{source} is {type(found).__name__}, not a Graph or other module, a Plan or a Run.")
        return found
    if source.endswith(".py"):
        raise Mistake(f"say what to take from the file, as in {source}:name.{_suggest(_script(source), '')}")
    if (path := _file(source)).suffix.lower() == ".json":
        return Plan.from_json(path.read_bytes())
    code = [
        each
        for file in custom
        for each in vars(_script(file)).values()
        if inspect.isclass(each) or inspect.isroutine(each)
    ]
    return load(path, custom={name: each for each in code if (name := own_name(each))})


def read_value(source: str) -> Any:
    """What `file.py:name` is, or gives if it is a function or class."""
    if not _is_script(source):
        raise Mistake(f"expected file.py:name, received {source!r}.")
    file, _, name = source.rpartition(":")
    script = _script(file)
    try:
        found = functools.reduce(getattr, name.split("."), script)
    except AttributeError:
        raise Mistake(f"{file} has no {name!r}.{_suggest(script, name)}") from None
    if not callable(found) or isinstance(found, nn.Module):
        return found
    try:
        inspect.signature(found).bind()
    except (TypeError, ValueError) as error:
        raise Mistake(f"{source} cannot be called without arguments: {error}.") from None
    with _users_code(Path(file)):
        return found()


def _is_script(source: str) -> bool:
    return source.rpartition(":")[0].endswith(".py")


def _file(name: str) -> Path:
    if not (path := Path(name)).is_file():
        raise Mistake(f"{name!r} is a folder, not a file." if path.is_dir() else f"there is no file {name!r}.")
    return path


def _suggest(script: ModuleType, name: str) -> str:
    def likely(value: Any) -> bool:
        return isinstance(value, Subject) or (callable(value) and getattr(value, "__module__", "") == script.__name__)

    names = [key for key, value in vars(script).items() if likely(value) and not key.startswith("_")]
    close = difflib.get_close_matches(name, names) or names[:8]
    return f" It has: {', '.join(close)}." if close else ""


@contextlib.contextmanager
def _users_code(path: Path) -> Iterator[None]:
    """It sees no arguments, and what it prints goes to stderr, so that the command's output can be piped."""
    arguments, sys.argv = sys.argv, [str(path)]
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        raise ScriptError(f"running {path} failed.") from error
    finally:
        sys.argv = arguments


def _script(name: str) -> ModuleType:
    """The file, run once as a module that can import its neighbours. Its `__main__` block is left out."""
    path = _file(name).resolve()
    key = path.stem
    while key in sys.modules:
        if getattr(sys.modules[key], "__file__", None) == str(path):
            return sys.modules[key]
        key += "_"
    spec = importlib.util.spec_from_file_location(key, path)
    if spec is None or spec.loader is None:
        raise Mistake(f"{name!r} is not a Python file.")
    sys.path[:0] = [folder for folder in (str(path.parent), str(Path.cwd())) if folder not in sys.path]
    sys.modules[key] = script = importlib.util.module_from_spec(spec)
    with _users_code(Path(name)):
        spec.loader.exec_module(script)
    return script
