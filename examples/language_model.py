"""STILPlus on one LoRA adapter of a language model, with a task per text file. Needs: pip install ".[pretrained]".

Without files, the tasks are Python's language reference and the source code of its argparse module.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from avalanche_ext import STILPlus

LENGTH = 48

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("files", type=Path, nargs="*", help="text in UTF-8")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a model name or folder")
parser.add_argument(
    "--samples", type=int, default=160, help=f"pieces of {LENGTH} tokens per task; a tenth is for testing"
)
arguments = parser.parse_args()

texts = [path.read_text(encoding="utf-8-sig") for path in arguments.files]
texts = texts or ["".join(topics.values()), Path(argparse.__file__).read_text(encoding="utf-8")]
torch.manual_seed(0)
tokenizer, train, test = AutoTokenizer.from_pretrained(arguments.model), [], []
for text in texts:
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < 10 * LENGTH:
        parser.error(f"A text has {len(tokens)} tokens. Give at least {10 * LENGTH}.")
    pieces = tokens.unfold(0, LENGTH, LENGTH)
    samples = [{"input_ids": ids, "labels": ids} for ids in pieces[torch.randperm(len(pieces))[: arguments.samples]]]
    test.append(samples[::10])
    train.append([sample for index, sample in enumerate(samples) if index % 10])

model = get_peft_model(AutoModelForCausalLM.from_pretrained(arguments.model), LoraConfig(task_type="CAUSAL_LM", r=8))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
# With no criterion, the model computes its own loss.
strategy = STILPlus(model=model, optimizer=optimizer, criterion=None, train_mb_size=4)


@torch.no_grad()
def perplexity(network: torch.nn.Module, task: int) -> float:
    return float(network.eval()(**torch.utils.data.default_collate(test[task])).loss.exp())


before, then = [perplexity(model, task) for task in range(len(texts))], []
for samples in train:
    task = strategy.learn(samples)
    then.append(perplexity(strategy.export(task), task))

for task in strategy.finished_tasks():
    network = strategy.export(task)  # an ordinary PeftModel
    now, prompt = perplexity(network, task), test[task][0]["input_ids"][None, :8]
    print(f"Task {task}: perplexity {before[task]:.1f} before and {now:.1f} after, drift {now - then[task]:g}")
    written = network.generate(input_ids=prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=20)
    print(repr(tokenizer.decode(written[0])))
