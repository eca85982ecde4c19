"""A benchmark from a CSV file of labelled texts."""

import csv
import os
import textwrap
import unicodedata
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from avalanche.benchmarks.scenarios import CLScenario
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from avalanche_ext.datasets.batches import WholeBatchDataset
from avalanche_ext.errors import InputError, require, unknown
from avalanche_ext.inspection.classes import spelling
from avalanche_ext.streams.checks import compare_classes
from avalanche_ext.streams.image_files import natural_key
from avalanche_ext.streams.own_data import SPLITS, deal, set_test_aside
from avalanche_ext.streams.tasks import Task, first, make_benchmark

MAX_BYTES = 2**28
MAX_TOKENS, TOKENIZED_AT_ONCE = 8192, 256
PADDING = -1  # No tokenizer has this id, and some have none for padding.

Rows = dict[str, dict[str, list[int]]]  # the rows' numbers, by split and class


class _Row(NamedTuple):
    text: str
    label: str
    task: str
    split: str


@dataclass(eq=False)
class Texts(WholeBatchDataset):
    x: Tensor
    y: Tensor
    classes: Sequence[str]

    def __len__(self) -> int:
        return len(self.y)

    def fetch(self, indices: Tensor) -> list[Tensor]:
        return [self.x[indices], self.y[indices]]

    def checksum(self) -> int:
        return zlib.crc32(self.x.numpy().data, zlib.crc32(self.y.numpy().data))


def from_csv(
    data: str | os.PathLike[str],
    tokenizer: str,
    tasks: int | None = None,
    text: str = "text",
    label: str = "label",
    task: str | None = None,
    max_tokens: int = 64,
) -> CLScenario:
    """A sample is a row of token ids, padded with -1. `tokenizer` is a model on the Hub, or a folder that holds one.

    `text`, `label` and `task` name columns. Without a task column, the sorted classes are dealt into `tasks` runs.
    Without a column called `split`, a fixed fifth of each class is set aside for testing.
    """
    is_count = type(max_tokens) is int and 1 <= max_tokens <= MAX_TOKENS
    require(is_count, "max_tokens", max_tokens, f"a whole number from 1 to {MAX_TOKENS}")
    rows = list(_read(Path(data).expanduser(), text, label, task))
    if not rows:
        raise InputError(f"{data} has no texts. Put one on each line under the line that names the columns.")
    by_task: dict[str, Rows] = {}
    for number, row in enumerate(rows):
        by_task.setdefault(row.task, {}).setdefault(row.split, {}).setdefault(row.label, []).append(number)
    sources = {name: f"{data}, task {name!r}" if name else data for name in _sorted(by_task, "task")}
    whole = [_with_test(by_task[name], rows, source) for name, source in sources.items()]
    if len({"valid" in splits for splits in whole}) > 1:
        raise InputError(f"Only some tasks of {data} have validation rows. Give all tasks some, or none.")
    named = [(splits, _sorted({name for own in splits.values() for name in own}, "class")) for splits in whole]
    parts = first(named, tasks) if rows[0].task else [(whole[0], own) for own in deal(named[0][1], tasks, data)]
    for source, (_, classes) in zip(sources.values(), parts, strict=False):
        if len(classes) < 2:  # Any model would score 100%.
            raise InputError(f"{source} has only the class {classes[0]!r}. Add another, or merge it with another task.")
    ids = _token_ids([row.text for row in rows], tokenizer, max_tokens)
    return make_benchmark([_task(ids, splits, classes) for splits, classes in parts])


def _read(path: Path, text: str, label: str, task: str | None) -> Iterator[_Row]:
    lines = _lines(path)
    _, header, delimiter = next(lines, (0, [], ","))
    names = [name.casefold() for name in header]
    wanted = {"text": text, "label": label, "task": task or "task", "split": "split"}
    columns = {role: names.index(name) for role, given in wanted.items() if (name := str(given).casefold()) in names}
    for role in ("text", "label", *["task"] * bool(task)):
        if role not in columns:
            raise InputError(
                f"{path} has no column {wanted[role]!r}. Its first line must name the columns, and has {header[:10]}. "
                f"To use one of those, add --benchmark-args {role}=NAME."
            )
    if twice := [names[at] for at in columns.values() if names.count(names[at]) > 1]:
        raise InputError(f"{path} has two columns called {twice[0]!r}. Rename one.")
    labels, spanning = set(), {}
    for number, cells, _ in lines:
        where = f"Line {number} of {path}"
        if any(cells[len(header) :]):
            raise InputError(f"{where} has more cells than the first line. Put a text with commas in quotes.")
        found = {role: cells[at] if at < len(cells) else "" for role, at in columns.items()}
        found |= {role: " ".join(cell.split()) for role, cell in found.items() if role != "text"}
        if empty := [role for role, cell in found.items() if not cell]:
            raise InputError(f"{where} has no {wanted[empty[0]]}. Fill that cell, or remove the line.")
        if all(cell.casefold() == names[columns[role]] for role, cell in found.items()):
            raise InputError(f"{where} names the columns again. Remove that line.")
        if "split" in found and found["split"].lower() not in SPLITS:
            raise InputError(f"{where}: {unknown('split', found['split'], SPLITS)}")
        labels.add(found["label"])
        if "\n" in (whole := delimiter.join(cells)):
            spanning[number] = [line.split(delimiter) for line in whole.split("\n") if line.strip()]
        yield _Row(found["text"], found["label"], found.get("task", ""), SPLITS.get(found.get("split", "").lower(), ""))
    for number, inner in spanning.items():  # Two stray quotes make one cell of all the rows between them.
        if all(len(row) >= len(header) and labels & {cell.strip() for cell in row} for row in inner):
            raise InputError(
                f"The {len(inner)} lines up to line {number} of {path} look like rows, but lie between two quotes. Put "
                "a text that begins with a quote in quotes, and double those inside it."
            )


def _lines(path: Path) -> Iterator[tuple[int, list[str], str]]:
    """Each line that is not empty: its number, its cells, and what stands between them."""
    csv.field_size_limit(max(MAX_BYTES, csv.field_size_limit()))
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES >> 20} MiB. Use a part of it, or a benchmark of your own.")
        with path.open(encoding="utf-8-sig", newline="") as file:
            heading = next((line for line in file if line.strip()), "")
            file.seek(0)
            reader = csv.reader(file, delimiter=max(",;\t", key=heading.count), skipinitialspace=True, strict=True)
            for cells in reader:
                if any(cells := [unicodedata.normalize("NFC", cell.strip()) for cell in cells]):
                    yield reader.line_num, cells, reader.dialect.delimiter
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path given as data.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
    except csv.Error as error:
        raise InputError(f"Cannot read line {reader.line_num} of {path} ({error}). Check its quotes.") from None


def _with_test(splits: Rows, rows: Sequence[_Row], source: object) -> Rows:
    if "" in splits:
        return set_test_aside(splits[""], noun="text", content=lambda at: " ".join(rows[at].text.casefold().split()))
    if missing := sorted({"train", "test"} - splits.keys()):
        raise InputError(f"No row of {source} has the split {missing[0]}. Add some, or remove the split column.")
    for split in splits.keys() - {"train"}:
        compare_classes(source, splits["train"], splits[split], split)
    return splits


def _sorted(names: set[str] | dict[str, Rows], kind: str) -> list[str]:
    ordered, first_spelt = sorted(names, key=natural_key), dict[str, str]()
    for name in ordered:
        if (other := first_spelt.setdefault(spelling(name).casefold(), name)) != name:
            cause = "case" if name.casefold() == other.casefold() else "spelling"
            raise InputError(f"{other!r} and {name!r} differ only in {cause}. Spell a {kind} alike on every line.")
    return ordered


def _token_ids(texts: list[str], name: str, max_tokens: int) -> Tensor:
    try:
        import transformers

        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except ImportError:
        raise InputError('Texts need transformers. In a clone, run: pip install -e ".[pretrained]"') from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = textwrap.shorten(str(error), 160)
        raise InputError(f"Cannot load a tokenizer from {name} ({cause}). Name a text model on the Hub.") from None
    most, rows = min(max_tokens, tokenizer.model_max_length), list[Tensor]()
    for at in range(0, len(texts), TOKENIZED_AT_ONCE):  # A tokenizer's output takes far more memory than its ids.
        ids = tokenizer(texts[at : at + TOKENIZED_AT_ONCE], truncation=True, max_length=most).input_ids
        rows += [torch.tensor(row, dtype=torch.long) for row in ids]
    return pad_sequence(rows, True, PADDING)


def _task(ids: Tensor, splits: Rows, classes: Sequence[str]) -> Task:
    def part(by_class: dict[str, list[int]]) -> Texts:
        pairs = [(number, y) for y, name in enumerate(classes) for number in by_class.get(name, ())]
        numbers, y = torch.tensor(pairs, dtype=torch.long).reshape(-1, 2).T.contiguous()
        return Texts(ids[numbers], y, classes)

    return Task(part(splits["train"]), part(splits["test"]), part(splits["valid"]) if "valid" in splits else None)
