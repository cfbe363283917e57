"""The file itself: safetensors, with one metadata entry that holds a versioned, checksummed JSON document."""

import contextlib
import json
import os
import secrets
import stat
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import safetensors
import safetensors.torch
import torch

from graphmod.storage import limits
from graphmod.storage.limits import Refusal, expect

VERSION = 1
KEY = "graphmod"  # The only entry: safetensors writes several in no fixed order.
_FOREIGN = "it is not a graph file, or its start is damaged.\n  A graph file is what graphmod.save writes."


def _dump(document: dict[str, Any]) -> str:
    return json.dumps(document, separators=(",", ":"), allow_nan=False)


def seal(document: dict[str, Any]) -> str:
    """The text to store. Its checksum is that of the same text without the checksum."""
    content = {"version": VERSION} | document
    return _dump(content | {"crc32": zlib.crc32(_dump(content).encode())})


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def _unseal(text: str) -> dict[str, Any]:
    limits.check_json(text)
    document = expect(json.loads(text, parse_constant=_no_constant), dict, "its structure")
    if (version := expect(document.get("version"), int, "its version")) > VERSION:
        raise Refusal(f"it has format version {version}, and this graphmod reads up to {VERSION}.\n  Upgrade graphmod.")
    if version < 1 or document.pop("crc32", None) != zlib.crc32(_dump(document).encode()):
        raise Refusal("it is damaged: its structure does not match its checksum.")
    return document


def _check_header(path: str) -> None:
    if not stat.S_ISREG((status := os.stat(path)).st_mode):  # Opening a pipe would wait for a writer.
        raise Refusal("it is not a regular file.")
    with open(path, "rb") as file:
        start = file.read(9)
    if len(start) < 9:
        raise Refusal(f"it is truncated, to {len(start)} bytes.")
    length = int.from_bytes(start[:8], "little")
    if start[8:] != b"{" or length >= 2**40:
        raise Refusal(_FOREIGN)
    if length > limits.MAX_HEADER_BYTES:
        raise Refusal(f"its header is past the limit of {limits.MAX_HEADER_BYTES // 2**20} MiB.")
    if 8 + length > status.st_size:
        raise Refusal(f"it is truncated: its header alone takes {8 + length} bytes, and it has {status.st_size}.")


@contextlib.contextmanager
def opened(path: str) -> Iterator[tuple[dict[str, Any], Callable[[str], torch.Tensor]]]:
    """The document, and a function from a block's name to its data, which is mapped to the file."""
    _check_header(path)
    try:
        with safetensors.safe_open(path, framework="pt", device="cpu") as file:
            if (text := (file.metadata() or {}).get(KEY)) is None:
                raise Refusal(
                    "it is a safetensors file with no graph in it.\n"
                    "  For weights alone, use graph.load_state_dict(safetensors.torch.load_file(path))."
                )
            yield _unseal(text), file.get_tensor
    except safetensors.SafetensorError as error:
        raise Refusal(f"it is truncated or damaged. safetensors says: {str(error)[:200]}") from None


def _sync(path: str, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write(path: str, document: dict[str, Any], data: dict[str, torch.Tensor]) -> None:
    """Afterwards `path` is the whole new file or, if anything failed, what it was before."""
    limits.check_json(text := seal(document))
    target = os.path.realpath(path)  # A link keeps pointing at the file.
    exists = os.path.exists(target)
    if exists and not os.path.isfile(target):
        raise Refusal(f"{path!r} is not a regular file.")
    folder = os.path.dirname(target)
    temporary = os.path.join(folder, f".graphmod-{secrets.token_hex(8)}.tmp")
    try:
        os.close(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if exists else 0o666))
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    try:
        mode = stat.S_IMODE(os.stat(target if exists else temporary).st_mode)
        try:
            safetensors.torch.save_file(data, temporary, {KEY: text})
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write {path!r}: {error}") from error
        _check_header(temporary)
        _sync(temporary, os.O_RDWR)
        os.chmod(temporary, mode)  # Some releases of safetensors make the file private.
        os.replace(temporary, target)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise
    with contextlib.suppress(OSError):  # Not every system can sync a folder.
        _sync(folder, os.O_RDONLY)
