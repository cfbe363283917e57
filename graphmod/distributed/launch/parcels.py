"""Sending functions and values between processes, those defined in a script or a notebook too."""

import importlib
import io
import linecache
import marshal
import pickle
import sys
import threading
import types
from collections.abc import Sequence
from typing import Any

import cloudpickle
import torch

from graphmod import internals

_registry = threading.Lock()  # cloudpickle has one list of the modules that it sends by value.


def _importable(name: str) -> bool:
    """Whether another process would find this module by its name. One that was loaded from a path may not be."""
    if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False) and "." not in name:
        return False  # It calls `launch` while it is being imported, and would again.
    parent = name.rpartition(".")[0]
    path = getattr(sys.modules.get(parent), "__path__", None)
    if parent and (path is None or not _importable(parent)):
        return False
    return any(finder.find_spec(name, path) for finder in sys.meta_path if hasattr(finder, "find_spec"))


class _Sender(cloudpickle.Pickler):
    """Notes the classes and functions that travel as code."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.definitions: list[Any] = []
        self.files: set[str] = set()
        self.registered: list[types.ModuleType] = []
        self._scopes: dict[str, dict[str, Any]] = {}
        self._seen = {"__main__", *cloudpickle.list_registry_pickle_by_value()}

    def persistent_id(self, value: Any) -> tuple[str, str | None] | None:
        """The globals of such functions become those of a module of the same name, where `torch.compile` looks."""
        if type(value) is dict and "__name__" in value and any(value is each for each in self.globals_ref.values()):
            name = value["__name__"]
            sent = name == "__main__" or any(name == module.__name__ for module in self.registered)
            if sent and self._scopes.setdefault(name, value) is value:
                return name, value.get("__package__")
        return None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):  # cloudpickle would drop its file's name, which errors and nodes cite.
            self.files.add(value.co_filename)
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, types.ModuleType) and type(value) is not types.ModuleType:  # As `torch.backends.cudnn` is.
            return importlib.import_module, (value.__name__,)
        if not isinstance(value, type | types.FunctionType):
            return super().reducer_override(value)
        if (name := value.__module__) not in self._seen:
            self._seen.add(name)
            module = sys.modules.get(name)
            source = vars(module).get("__file__") if module else None
            if module and module.__name__ == name and str(source).endswith(".py") and not _importable(name):
                cloudpickle.register_pickle_by_value(module)
                self.registered.append(module)
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented:
            self.definitions.append(value)
        return reduced


class _Receiver(pickle.Unpickler):
    def __init__(self, data: bytes, device: torch.device | str) -> None:
        super().__init__(io.BytesIO(data))
        self._device = str(device)

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._storage if found is internals.UNPICKLE_STORAGE else found

    def _storage(self, data: bytes) -> Any:
        """PyTorch would put it where the sender had it, and so every rank's copy on one GPU."""

        def place(storage: Any, location: str) -> Any:
            return torch.serialization.default_restore_location(storage, "cpu" if location == "cpu" else self._device)

        return torch.load(io.BytesIO(data), map_location=place, weights_only=False)

    def persistent_load(self, scope: tuple[str, str | None]) -> dict[str, Any]:
        module = sys.modules.setdefault(scope[0], types.ModuleType(scope[0]))
        module.__package__ = scope[1]
        return vars(module)


def pack(value: Any) -> tuple[bytes, list[Any]]:
    """The bytes to send, and the definitions in them, which a reply may name."""
    sender = _Sender(file := io.BytesIO())
    with _registry:
        try:
            sender.dump(value)
            cells = {name: entry for name in sender.files if len(entry := linecache.cache.get(name, ())) > 1}
            sender.dump((list(sender.definitions), cells))  # The text of a notebook's cells is in no file.
        finally:
            for module in sender.registered:
                cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue(), sender.definitions


def unpack(data: bytes, device: torch.device | str) -> tuple[Any, list[Any]]:
    """The inverse of `pack`, with tensors that were on an accelerator now on `device`.

    What the sender's script defined can then be found by name, as `torch.save` needs.
    """
    reader = _Receiver(data, device)
    value, (definitions, cells) = reader.load(), reader.load()
    linecache.cache.update(cells)
    for each in definitions:
        if each.__module__ == "__main__" and each.__qualname__.isidentifier():
            setattr(sys.modules["__main__"], each.__qualname__, each)
    return value, definitions


def pack_reply(value: Any, definitions: Sequence[Any]) -> bytes:
    """Definitions go back as numbers: cloudpickle would replace the methods of the sender's classes with copies."""
    numbers = {id(each): number for number, each in enumerate(definitions)}

    class Replier(cloudpickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            return numbers.get(id(value))

    Replier(file := io.BytesIO()).dump(value)
    return file.getvalue()


def unpack_reply(data: bytes, definitions: Sequence[Any]) -> Any:
    class Reader(pickle.Unpickler):
        def persistent_load(self, number: int) -> Any:
            return definitions[number]

    return Reader(io.BytesIO(data)).load()
