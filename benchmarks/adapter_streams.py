"""The streams and pretrained models of adapters.py."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import timm
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils.data import default_collate

from avalanche_ext import streams

MINILM, RESNET = "sentence-transformers/all-MiniLM-L6-v2", "timm/resnet18.a1_in1k"
RANK = 8
POLARITIES = {"-": 0, "negative": 0, "+": 1, "positive": 1, "neutral": 2}

Samples = list[dict[str, Any]]


class Stream(NamedTuple):
    parts: dict[str, list[Samples]]  # by split, then by task. Each task's classes count from 0.
    classes: int
    epochs: int
    collate: Callable[..., Any]
    model: Callable[[int], nn.Module]  # from the number of outputs


class MeanPooled(nn.Module):
    """MiniLM was trained for the mean over tokens, and not for the first token that its stock classifier reads."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.encoder = transformers.AutoModel.from_pretrained(MINILM, add_pooling_layer=False)
        self.head = nn.Linear(self.encoder.config.hidden_size, outputs)

    def features(self, **x: torch.Tensor) -> torch.Tensor:
        mask = x["attention_mask"][..., None]
        return (self.encoder(**x).last_hidden_state * mask).sum(1) / mask.sum(1)

    def forward(self, **x: torch.Tensor) -> torch.Tensor:
        return self.head(self.features(**x))


def minilm(outputs: int) -> nn.Module:
    config = LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=["query", "value"], modules_to_save=["head"])
    return get_peft_model(MeanPooled(outputs), config)


def resnet(outputs: int) -> nn.Module:
    base = timm.create_model(RESNET.removeprefix("timm/"), pretrained=True, num_classes=outputs)
    timm.utils.freeze(base)  # An adapter holds no running statistics.
    config = LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=r"layer.*conv\d", modules_to_save=["fc"])
    return get_peft_model(base, config)


def clinc150(data: Path, seed: int) -> Stream:
    """20 of each intent's 100 training queries, and all its test queries."""
    table, tokenizer = pd.read_csv(data / "clinc150.csv"), transformers.AutoTokenizer.from_pretrained(MINILM)
    table["labels"] = table.groupby("domain").intent.rank(method="dense").astype(int) - 1
    parts = {}
    for split, count in (("train", 20), ("val", 20), ("test", 30)):
        rows = table[table.split.str.startswith(split)].groupby("intent").sample(count, random_state=seed)
        parts[split] = [
            [{"input_ids": tokenizer(row.text).input_ids, "labels": row.labels} for row in domain.itertuples()]
            for _, domain in rows.groupby("domain")
        ]
    return Stream(parts, 15, 5, transformers.DataCollatorWithPadding(tokenizer), minilm)


def sentiment(data: Path, seed: int) -> Stream:
    """Up to 80 sentences per task and split, of 32 tokens at most. The seed orders the tasks."""
    tokenizer, draws = transformers.AutoTokenizer.from_pretrained(MINILM), torch.Generator().manual_seed(seed)
    folders = sorted([*data.glob("asc/Bing*/asc/*"), *data.glob("asc/XuSemEval/asc/14/*")])
    folders = [folders[index] for index in torch.randperm(len(folders), generator=draws)]

    def read(path: Path) -> Samples:
        rows = list(json.loads(path.read_bytes()).values())
        return [
            {
                **tokenizer(row["term"], row["sentence"], truncation=True, max_length=32),
                "labels": POLARITIES[row["polarity"]],
            }
            for row in (rows[index] for index in torch.randperm(len(rows), generator=draws)[:80])
        ]

    files = {"train": "train.json", "val": "dev.json", "test": "test.json"}
    parts = {split: [read(folder / name) for folder in folders] for split, name in files.items()}
    return Stream(parts, 3, 5, transformers.DataCollatorWithPadding(tokenizer), minilm)


def cifar100(data: Path, seed: int) -> Stream:
    """320 random images per task and split, enlarged to 64 pixels."""
    draws, parts = torch.Generator().manual_seed(seed), {"train": [], "val": [], "test": []}
    for task in streams.cifar100(data).parts:
        train, test = (torch.randperm(len(part), generator=draws) for part in (task.train, task.test))
        chosen = task.train.fetch(train[:320]), task.train.fetch(train[320:640]), task.test.fetch(test[:320])
        for split, (x, y) in zip(parts, chosen, strict=True):
            parts[split].append([{"x": image, "labels": int(label)} for image, label in zip(x, y, strict=True)])
    return Stream(parts, 10, 3, _enlarged, resnet)


def _enlarged(samples: Samples) -> dict[str, torch.Tensor]:
    batch = default_collate(samples)
    return batch | {"x": nn.functional.interpolate(batch["x"], 64, mode="bilinear")}


STREAMS = {stream.__name__: stream for stream in (clinc150, sentiment, cifar100)}
