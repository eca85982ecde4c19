"""A language model learns a new text and keeps what it knew. Needs: pip install ".[pretrained]".

The model writes its own old samples. Without a file, the new text is the source code of Python's argparse module.
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from avalanche_ext import STIL

LENGTH = 32

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", type=Path, nargs="?", default=Path(argparse.__file__), help="text in UTF-8")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a model name or folder")
parser.add_argument("--samples", type=int, default=160, help=f"old and new pieces of {LENGTH} tokens, at least 10")
parser.add_argument("--imitation", type=float, nargs="+", default=[1], help="the weights to try")
parser.add_argument("--out", type=Path, default=Path("old_against_new.png"))
arguments = parser.parse_args()

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
tokens = torch.tensor(tokenizer(arguments.file.read_text(encoding="utf-8-sig"), verbose=False).input_ids)
if min(len(tokens) // LENGTH, arguments.samples) < 10:
    parser.error(f"Give at least 10 samples, and a text of {10 * LENGTH} tokens. This one has {len(tokens)}.")
pieces = tokens.unfold(0, LENGTH, LENGTH)
new = pieces[torch.randperm(len(pieces))[: arguments.samples]]

start = torch.full((arguments.samples, 1), tokenizer.bos_token_id or tokenizer.eos_token_id or 0)
old = AutoModelForCausalLM.from_pretrained(arguments.model).generate(
    start, attention_mask=torch.ones_like(start), do_sample=True, top_k=0, min_new_tokens=LENGTH, max_new_tokens=LENGTH
)[:, 1:]


def split(rows: torch.Tensor) -> tuple[list[dict[str, torch.Tensor]], ...]:
    """A fifth is held out."""
    samples = [{"input_ids": ids, "labels": ids} for ids in rows]
    return samples[len(rows) // 5 :], samples[: len(rows) // 5]


(old_samples, old_held_out), (new_samples, new_held_out) = split(old), split(new)


def build(imitation: float = 1) -> STIL:
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(arguments.model), LoraConfig(task_type="CAUSAL_LM"))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    # With no criterion, the model computes its own loss.
    return STIL(model=model, optimizer=optimizer, criterion=None, train_mb_size=4, imitation=imitation)


def score(name: str, strategy: STIL) -> None:
    losses = [strategy.evaluate(held_out)["loss"] for held_out in (new_held_out, old_held_out)]
    print(f"{name}: the loss is {losses[0]:.2f} on the new text, and {losses[1]:.2f} on the old")
    axes.scatter(*losses, label=name)


figure = Figure(layout="constrained")
axes = figure.add_subplot(xlabel="Loss on the new text", ylabel="Loss on the old text", title="Lower is better")

strategy = build()
score("Before", strategy)
strategy.learn(new_samples)  # A first task has nothing to spare, so this is plain fine-tuning.
score("Plain", strategy)

for weight in arguments.imitation:
    strategy = build(weight)
    strategy.protect(old_samples)
    strategy.learn(new_samples)
    score(f"Protected, imitation={weight:g}", strategy)

axes.legend()
figure.savefig(arguments.out)
print(f"The plot is in {arguments.out}.")
