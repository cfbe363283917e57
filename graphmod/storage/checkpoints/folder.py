"""A checkpoint on disk: a manifest, which names the one folder of data that counts and has its files' checksums.

    run/graphmod-checkpoint.json
    run/data-3f9c0a17d2b4e865/{.metadata, __0_0.distcp, __1_0.distcp, values.pt}

A save fills a new folder of data and then replaces the manifest, so whenever it is cut short the old one stands. The
first save builds all of `run` under another name, so if the path exists it holds a checkpoint.
"""

import contextlib
import errno
import json
import os
import re
import secrets
import shutil
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from graphmod.storage.limits import Refusal

VERSION = 1
MANIFEST = "graphmod-checkpoint.json"
_DATA = re.compile(r"data-[0-9a-f]{16}")
_FILE = re.compile(r"\.?\w[\w.]*")
Checksums = dict[str, list[int]]  # Each file's size and CRC-32.


def checksum(file: Path) -> list[int]:
    size = total = 0
    with file.open("rb") as stream:
        while block := stream.read(1 << 22):
            size, total = size + len(block), zlib.crc32(block, total)
    return [size, total]


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def sync(folder: Path) -> None:
    with contextlib.suppress(OSError), _opened(folder) as descriptor:  # Not every system can sync a folder.
        os.fsync(descriptor)


def write_file(file: Path, content: bytes) -> None:
    with file.open("wb") as stream:
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())


def _draft(path: Path) -> Path:
    return path.with_name(f".{path.name}.graphmod-unfinished")


def _home(path: Path) -> Path:
    """The folder that a save goes into."""
    return path if path.exists() else _draft(path)


@contextlib.contextmanager
def locked(path: Path, *, writing: bool) -> Iterator[None]:
    """Keep other jobs from removing data that is being written or read, where the file system has locks.

    The lock is on the checkpoint's own folder. A first save locks its draft, which stays locked when it is renamed.
    """
    with contextlib.ExitStack() as stack:
        while sys.platform != "win32":
            import fcntl

            home = _home(path) if writing else path
            try:
                if home != path:
                    with contextlib.suppress(FileExistsError):
                        home.mkdir()
                descriptor = stack.enter_context(_opened(home))
                fcntl.flock(descriptor, fcntl.LOCK_EX if writing else fcntl.LOCK_SH)
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # A forked process may share the descriptor.
                if os.path.samestat(os.fstat(descriptor), _home(path).stat()):
                    break
            except FileNotFoundError:
                if not writing or home.is_symlink() or not path.parent.is_dir():
                    break
            except OSError:
                break
            stack.close()  # The job that had the lock has renamed or removed the folder.
        yield


def _sweep(path: Path, keep: str | None) -> None:
    for each in path.iterdir():
        if _DATA.fullmatch(each.name) and each.name != keep:
            shutil.rmtree(each, ignore_errors=True)


def begin(path: Path) -> Path:
    """A new, empty folder for data. What earlier saves left unfinished is removed."""
    if path.exists() and not path.is_dir():
        raise Refusal("a checkpoint is a folder, and that is a file.")
    home = _home(path)
    if home == path:
        shutil.rmtree(_draft(path), ignore_errors=True)
    with contextlib.suppress(Refusal, FileNotFoundError):
        _sweep(home, read_manifest(path)[0].name if home == path else None)
    data = home / f"data-{secrets.token_hex(8)}"
    data.mkdir(parents=True)
    return data


def abandon(path: Path, data: Path) -> None:
    """Remove a save's data, unless it has become the checkpoint."""
    with contextlib.suppress(Refusal, OSError):
        if read_manifest(path)[0] == data:
            return
    shutil.rmtree(data if data.parent == path else data.parent, ignore_errors=True)


def commit(path: Path, data: Path, files: Checksums) -> None:
    manifest = {"format": "graphmod checkpoint", "version": VERSION, "data": data.name, "files": files}
    write_file(data / MANIFEST, json.dumps(manifest, indent=1).encode())
    sync(data)
    os.replace(data / MANIFEST, data.parent / MANIFEST)
    sync(data.parent)
    if data.parent != path:
        os.rename(data.parent, path)
        sync(path.parent)
    _sweep(path, data.name)


def read_manifest(path: Path) -> tuple[Path, Checksums]:
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, "there is no checkpoint", str(path))
    if not (path / MANIFEST).is_file():
        found = f"it has no {MANIFEST}" if path.is_dir() else "it is a file"
        raise Refusal(f"{found}.\n  A checkpoint is the folder that graphmod.save_checkpoint writes.")
    try:
        manifest: Any = json.loads((path / MANIFEST).read_bytes())
        if manifest["version"] > VERSION:
            raise Refusal(
                f"it has format version {manifest['version']}, and this graphmod reads up to {VERSION}.\n"
                "  Upgrade graphmod."
            )
        files = {name: [int(size), int(total)] for name, (size, total) in manifest["files"].items()}
        valid = manifest["version"] >= 1 and _DATA.fullmatch(manifest["data"]) and all(map(_FILE.fullmatch, files))
    except Refusal:
        raise
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
        valid = False
    if not valid:
        raise Refusal(f"its {MANIFEST} is damaged.")
    return path / manifest["data"], files


def check_seen(data: Path) -> None:
    if not data.is_dir():
        raise Refusal(f"{data.name} is missing. On several machines, a checkpoint needs a file system that all share.")


def check_file(file: Path, expected: list[int]) -> None:
    name = f"{file.parent.name}/{file.name}"
    if not file.is_file():
        raise Refusal(f"it is damaged: {name} is missing.")
    if (size := file.stat().st_size) != expected[0]:
        raise Refusal(f"it is damaged: {name} has {size} bytes, and was written with {expected[0]}.")
    if checksum(file) != expected:
        raise Refusal(f"it is damaged: {name} does not match its checksum.")
