"""After an error, the user is told what became of the task, and cannot store the same one twice by trying again."""

import torch
from avalanche.benchmarks.utils import AvalancheDataset

from avalanche_ext.core.seeding import private_randomness
from avalanche_ext.datasets.collating import collate
from avalanche_ext.datasets.experiences import classes_of
from avalanche_ext.engine.attempt import Attempt, Stage
from avalanche_ext.errors import InputError
from avalanche_ext.inspection.nests import checksum, tensors_in

COMPARED_SAMPLES = 16


class Endings:
    """Knows each experience that got its number from us by a digest. That can only refuse one, and never remove one."""

    def __init__(self) -> None:
        self._tasks: dict[str, int] = {}  # by digest
        self._open_digest: str | None = None
        self._follows_error = False

    def check_new(self, dataset: AvalancheDataset | None, attempt: Attempt, size: int) -> None:
        """There is no `dataset` if the user has said which task this is. `size` is that of a training batch."""
        self._open_digest = None if dataset is None else _digest(dataset, attempt, size)
        if self._follows_error and (twin := self._tasks.get(self._open_digest or "")) is not None:
            raise InputError(
                f"These samples were stored as task {twin} before the error, and would now be learnt a second time. "
                f"Go on with the next experience, or call forget({twin}) first."
            )

    def note_ending(self, attempt: Attempt | None) -> None:
        if attempt is not None and attempt.stage == Stage.COMMITTED:
            self._tasks |= {} if self._open_digest is None else {self._open_digest: attempt.label}
            self._follows_error = False

    def forget(self, label: int) -> None:
        self._tasks = {digest: task for digest, task in self._tasks.items() if task != label}

    def explain(self, error: BaseException, attempt: Attempt | None) -> None:
        self.note_ending(attempt)
        self._follows_error |= attempt is not None or not isinstance(error, InputError)
        if attempt is None:
            note = None if isinstance(error, InputError) else "No task had begun, so nothing has changed."
        elif attempt.stage == Stage.COMMITTED:
            note = f"Task {attempt.naming.name or attempt.label!r} was stored. Go on with the next one, or forget it."
        elif attempt.protects:
            note = "Nothing has changed."
        else:
            note = f"Task {attempt.naming.name or attempt.label!r} was undone. It can be trained again."
        if note and note not in getattr(error, "__notes__", ()):
            error.add_note(note)


def _digest(dataset: AvalancheDataset, attempt: Attempt, size: int) -> str:
    labels = dict(enumerate(attempt.naming.classes.labels))
    present = [labels.get(column) for column in classes_of(dataset).unique().tolist()] if labels else []
    with private_randomness(torch.device("cpu"), "digest"):
        rows = torch.linspace(0, len(dataset) - 1, COMPARED_SAMPLES).long().split(size)
        samples = checksum(tensors_in([collate(dataset.eval(), each.tolist(), size)[:2] for each in rows]))
    return repr((len(dataset), present, samples))
