"""Write a job's tables, figures and settings without overwriting a file that somebody else wrote or edited.

A hidden file in the folder has a checksum of each file that we wrote.
"""

import hashlib
import itertools
import json
import sys
from collections.abc import Callable
from pathlib import Path

from avalanche_ext.files import replacing, write_text

CHECKSUMS = ".avalanche-ext.json"


def write_own(path: Path, write: Callable[[Path], object]) -> Path:
    """Returns where `write` has put it. If the name is taken by another file, ours is `name.1.suffix`, and so on."""
    known = _checksums(path.parent)
    names = itertools.chain([path], (path.with_suffix(f".{number}{path.suffix}") for number in itertools.count(1)))
    target = next(name for name in names if not name.exists() or known.get(name.name) == _checksum(name))
    with replacing(target) as draft:
        write(draft)
    write_text(path.parent / CHECKSUMS, json.dumps(_checksums(path.parent) | {target.name: _checksum(target)}))
    if target != path:
        print(f"{path} is not as this command left it, so it stays, and ours is {target.name}.", file=sys.stderr)
    return target


def remove_own(path: Path) -> None:
    if path.is_file() and _checksums(path.parent).get(path.name) == _checksum(path):
        path.unlink()


def write_own_text(path: Path, text: str) -> None:
    write_own(path, lambda draft: draft.write_text(text, encoding="utf-8"))


def _checksums(folder: Path) -> dict[str, str]:
    try:
        return dict(json.loads((folder / CHECKSUMS).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):  # Then no file counts as ours, which loses nothing.
        return {}


def _checksum(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else "no file"
