"""Writes that leave the old file or the new one, whenever the process dies."""

import os
import platform
import stat
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

_HOST = f"{zlib.crc32(platform.node().encode()):08x}"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft to write, which takes the place of `path` once it is whole and on disk.

    A link is followed, and an existing file's permissions stay.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_drafts_of_dead_processes(path.parent)
    draft = path.with_name(f".{_HOST}-{os.getpid()}-{uuid.uuid4().hex}.partial")
    mode = stat.S_IMODE(path.stat().st_mode) if path.exists() else None
    try:
        draft.touch(0o666 if mode is None else 0o600)
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        if mode is not None:
            draft.chmod(mode)
        draft.replace(path)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        draft.unlink(missing_ok=True)


def _remove_drafts_of_dead_processes(folder: Path) -> None:
    for draft in folder.glob(f".{_HOST}-*-*.partial"):
        if (process := draft.name.split("-")[1]).isdigit() and not psutil.pid_exists(int(process)):
            draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")
