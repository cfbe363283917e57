"""Replacing several files of a folder at one stroke, and leaving the others alone.

A rename changes one name. So each name first becomes a link, through `current`, to its old content. One rename turns
`current` to the new files, and then those take the links' places. A reader sees all old files or all new ones, even
after a kill.

    folder/config.json -> .graphmod-unfinished/current/config.json
    folder/.graphmod-unfinished/{old/, new/, current -> old}
"""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from graphmod.storage.checkpoints.folder import locked, sync

_WORK = ".graphmod-unfinished"


def _files(folder: Path) -> list[Path]:
    return [each.relative_to(folder) for each in folder.rglob("*") if each.is_file()]


def _link(path: Path, target: Path, work: Path) -> None:
    (work / "link").symlink_to(os.path.relpath(target, path.parent))
    os.replace(work / "link", path)


def _settle(folder: Path) -> None:
    """Put in each link's place what it leads to."""
    work = folder / _WORK
    for name in {*_files(work / "old"), *_files(work / "new")}:
        path, current = folder / name, work / "current" / name
        if path.is_symlink() and _WORK in path.readlink().parts:
            if current.exists():
                os.replace(current, path)
            else:
                path.unlink()
            sync(path.parent)
    shutil.rmtree(work, ignore_errors=True)


def _lead_to_old(folder: Path, names: Iterable[Path]) -> bool:
    """False if the file system has no links."""
    work = folder / _WORK
    try:
        (work / "current").symlink_to("old")
        for name in names:
            if (folder / name).exists():
                (work / "old" / name).parent.mkdir(parents=True, exist_ok=True)
                os.link((folder / name).resolve(), work / "old" / name)
    except OSError:
        return False
    for each in (work / "old", work):
        sync(each)
    for name in names:
        _link(folder / name, work / "current" / name, work)
    return True


def _commit(folder: Path, obsolete: Iterable[Path]) -> None:
    work = folder / _WORK
    new, names = work / "new", []
    for name in _files(new):
        (folder / name).parent.mkdir(exist_ok=True)
        if exists := (folder / name).is_file():
            shutil.copymode(folder / name, new / name)
        if not exists or name.suffix != ".json" or (folder / name).read_bytes() != (new / name).read_bytes():
            names.append(name)
    gone = [name for name in obsolete if (folder / name).exists() and not (new / name).exists()]
    if len(names + gone) > 1 and _lead_to_old(folder, names + gone):
        sync(folder)
        _link(work / "current", new, work)
        sync(work)
        return
    for name in names:
        os.replace(new / name, folder / name)
    for name in gone:
        (folder / name).unlink()
    sync(folder)


@contextlib.contextmanager
def replacing(folder: Path, obsolete: Iterable[Path] = ()) -> Iterator[Path]:
    """An empty draft, whose files become `folder`'s, as the `obsolete` ones go, if the block ends well."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with locked(folder, writing=True):
        exists = folder.exists()
        draft = folder / _WORK / "new" if exists else folder.with_name(f".{folder.name}{_WORK}")

        def clear() -> None:
            _settle(folder)
            shutil.rmtree(draft, ignore_errors=True)

        clear()
        try:
            draft.mkdir(parents=True)
            yield draft
            for name in _files(draft):
                with (draft / name).open("r+b") as file:  # A full disk may show only now.
                    os.fsync(file.fileno())
            sync(draft)
            if exists:
                _commit(folder, obsolete)
            else:
                os.rename(draft, folder)
                sync(folder.parent)
        finally:
            clear()
