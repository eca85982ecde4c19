"""A state file on disk, and the side file with its training samples. A save replaces both or neither, and never what
somebody else has saved in between.
"""

import hashlib
import shutil
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from avalanche_ext.errors import InputError, StateFileError
from avalanche_ext.store.file import FORMAT, digest_in, encoded, load_tree, write_encoded

# By part, the key of its state that holds samples.
_SAMPLES = {"SimilarTasks": "samples", "Rehearsal": "samples", "BackwardTransfer": "held_out", "Imitation": "samples"}


def side_files(path: Path) -> tuple[Path, Path]:
    """The second holds the new samples until the state file has been replaced."""
    path = path.resolve()
    return path.with_name(f"{path.name}.samples"), path.with_name(f"{path.name}.samples.next")


class StateFiles:
    """Remembers the checksum of each file as this strategy last loaded or saved it."""

    def __init__(self) -> None:
        self.seen: dict[Path, str | None] = {}

    def write(self, tree: dict[str, Any], path: Path, overwrite: bool) -> None:
        path, (side, next_side) = path.resolve(), side_files(path)
        parts = tree["training"]["parts"] if tree["training"] else {}
        samples = {part: parts[part][key] for part, key in _SAMPLES.items() if parts.get(part, {}).get(key)}
        side_content = encoded(samples) if samples else None
        if side_content is not None:
            rest = parts | {part: parts[part] | {_SAMPLES[part]: {}} for part in samples}
            tree = tree | {"training": tree["training"] | {"parts": rest}}
        content = encoded(tree, samples=side_content and hashlib.sha256(side_content).hexdigest())
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(".avalanche-ext.lock")):
            found, digest = digest_in(path), hashlib.sha256(content).hexdigest()
            if not overwrite and path.exists() and found not in (self.seen.get(path, found), digest):
                raise InputError(
                    f"{path} has changed since this strategy loaded or saved it, so nothing was saved. To lose "
                    "nothing, save under another name, then load this file and learn your new tasks again. Or pass "
                    "overwrite=True, which drops the other writer's changes."
                )
            is_unseen = not overwrite and found not in (None, digest) and path not in self.seen
            if is_unseen and (version := digest_in(path, "format") or "").isdecimal() and int(version) > FORMAT:
                raise InputError(
                    f"{path} was saved by a newer release, so nothing was saved. Upgrade avalanche-ext and load it, or "
                    "save under another name. Or pass overwrite=True, which drops its tasks."
                )
            if is_unseen and (lost := sorted(_names_in(path) - _names(tree))):
                raise InputError(
                    f"{path} holds the task {lost[0]!r}, which this strategy lacks, so nothing was saved. Call load() "
                    "before you learn more tasks, or save under another name. Or pass overwrite=True, which drops it."
                )
            if next_side.exists() and digest_in(next_side) == digest_in(path, "samples"):  # The last save was killed.
                next_side.replace(side)
            if side_content is not None:
                write_encoded(side_content, next_side)
                for model in [each for each in (side, path) if each.exists()][:1]:
                    shutil.copymode(model, next_side)
            write_encoded(content, path)
            self.seen[path] = digest
            if side_content is None:
                side.unlink(missing_ok=True)
                next_side.unlink(missing_ok=True)
            else:
                next_side.replace(side)


def _names(tree: dict[str, Any]) -> set[str]:
    """Only tasks with names count. Numbered ones come again whenever a script is run again."""
    return {task["name"] for task in tree.get("finished", {}).get("tasks", {}).values() if task.get("name")}


def _names_in(path: Path) -> set[str]:
    try:
        return _names(load_tree(path, torch.device("cpu"))[1])
    except StateFileError:  # A damaged file has no task to lose.
        return set()


def with_samples(training: dict[str, Any], path: Path, device: torch.device) -> dict[str, Any]:
    """If the side file is missing, or is another save's, the plan says so, and the tasks can only be served."""
    if (wanted := digest_in(path, "samples")) is None:
        return training
    for side in (each for each in side_files(path) if digest_in(each) == wanted):
        try:
            samples, parts = load_tree(side, device)[1], training["parts"]
        except StateFileError as error:
            raise StateFileError(
                f"its side file {side.name} is damaged. Restore that, or remove it to serve"
            ) from error
        return training | {
            "parts": parts | {name: parts[name] | {_SAMPLES[name]: own} for name, own in samples.items()}
        }
    return training | {"plan": training["plan"] | {"missing": str(side_files(path)[0])}}


def require_samples(plan: Any, action: str) -> None:
    if plan and "missing" in plan:
        raise InputError(
            f"This strategy cannot {action}, because the samples in {plan['missing']} were missing or not this file's. "
            "Put the side file that was saved with it there, and load again."
        )
