"""STILPlus on one LoRA adapter of a Hugging Face text classifier. Needs: pip install ".[pretrained]".

Each domain of the data is a task, and its intents are the classes. Without --data, the texts are the first lines of
SciPy's manual pages, and the classes are the modules that they come from.
"""

import argparse
import csv
import inspect
import random
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from scipy import fft, integrate, linalg, ndimage, optimize, signal, sparse, special, stats
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

from avalanche_ext import STILPlus

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a model name or folder")
parser.add_argument("--data", type=Path, help="a CSV file with the columns domain, intent and text, such as CLINC150")
parser.add_argument("--tasks", type=int, default=3)
parser.add_argument("--samples", type=int, default=600, help="per task, of which a fifth is for testing")
parser.add_argument("--out", type=Path, default=Path("text.state"))
arguments = parser.parse_args()

if arguments.data:
    with arguments.data.open(encoding="utf-8-sig", newline="") as file:
        table = csv.DictReader(file)
        if not {"domain", "intent", "text"} <= set(table.fieldnames or ()):
            parser.error(f"The first line needs domain, intent and text, between commas. It has {table.fieldnames}.")
        rows = [(row["domain"], row["intent"], row["text"]) for row in table]
else:
    rows = [
        (str(domain), module.__name__, function.__doc__.strip().splitlines()[0])
        for domain, modules in enumerate(
            [(stats, linalg, signal), (ndimage, optimize, fft), (special, sparse, integrate)]
        )
        for module in modules
        for _, function in inspect.getmembers(module, inspect.isfunction)
        if function.__doc__
    ]

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
base, pad = AutoModelForSequenceClassification.from_pretrained(arguments.model), DataCollatorWithPadding(tokenizer)
model = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=16))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
strategy = STILPlus(model=model, optimizer=optimizer, train_mb_size=16, train_epochs=5)

random.Random(0).shuffle(rows)
finished = {}
for domain in sorted({row[0] for row in rows})[: arguments.tasks]:
    own = [row[1:] for row in rows if row[0] == domain][: arguments.samples]
    test, train = own[: len(own) // 5], own[len(own) // 5 :]
    samples = [{**tokenizer(text, truncation=True, max_length=32), "labels": intent} for intent, text in train]
    strategy.learn(samples, task=domain, collate_fn=pad)
    x = tokenizer([text for _, text in test], truncation=True, max_length=32, padding=True, return_tensors="pt")
    finished[domain] = x, [intent for intent, _ in test], strategy.predict(x, domain)

for domain, (x, intents, then) in finished.items():
    now, classes = strategy.predict(x, domain), strategy.classes(domain)
    right = sum(classes[column] == intent for column, intent in zip(now.argmax(1), intents, strict=True))
    print(f"Task {domain}: accuracy {right / len(intents):.1%}, largest logit drift {(now - then).abs().max():g}")
strategy.save(arguments.out, inference_only=True, frozen_weights=False)
adapters = len(finished) * 2 * model.get_nb_trainable_parameters()[0]
print(
    f"{arguments.out} has {arguments.out.stat().st_size:,} bytes. An adapter per task takes {adapters:,} in bfloat16."
)
