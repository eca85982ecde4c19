"""STILPlus on a Hugging Face text encoder. Needs: pip install ".[pretrained]".

The three tasks are toy ones, made from word lists. Test sentences use words that training never saw, so only what
the encoder knew beforehand can classify them.
"""

import argparse

import torch
from avalanche.benchmarks import nc_benchmark
from torch.utils.data import TensorDataset
from transformers import AutoModel, AutoTokenizer

from avalanche_ext import STILPlus

TASKS = [
    ("dog cat horse sheep lion tiger rabbit goat wolf deer", "car bus train truck tram taxi van bicycle tractor ship"),
    (
        "joy delight success triumph pleasure kindness bliss cheer glory comfort",
        "pain grief failure disaster misery cruelty sorrow agony horror despair",
    ),
    (
        "apple pear plum cherry mango peach grape lemon banana melon",
        "piano violin flute guitar trumpet drum cello harp oboe banjo",
    ),
]
SENTENCES = ("I read about the {}.", "Tell me about that {}.", "The {} was on my mind.", "What a {} it is.")


class Classifier(torch.nn.Module):
    """Avalanche passes a model one tensor, so the attention mask is worked out from the padding."""

    def __init__(self, name: str, padding: int) -> None:
        super().__init__()
        self.encoder, self.padding = AutoModel.from_pretrained(name), padding
        self.head = torch.nn.Linear(self.encoder.config.hidden_size, 2)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        mask = tokens != self.padding
        states = self.encoder(tokens, attention_mask=mask).last_hidden_state
        return self.head((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


def dataset(classes: tuple[str, str], words: slice) -> TensorDataset:
    pairs = [(s.format(w), y) for y, listed in enumerate(classes) for w in listed.split()[words] for s in SENTENCES]
    texts, labels = zip(*pairs, strict=True)
    tokens = tokenizer(list(texts), padding="max_length", max_length=12, truncation=True, return_tensors="pt")
    return TensorDataset(tokens.input_ids, torch.tensor(labels))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a model name or folder")
name = parser.parse_args().model

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(name)
train, test = ([dataset(classes, words) for classes in TASKS] for words in (slice(6), slice(6, None)))
benchmark = nc_benchmark(
    train, test, 3, True, shuffle=False, one_dataset_per_exp=True, class_ids_from_zero_in_each_exp=True
)
model = Classifier(name, tokenizer.pad_token_id)
optimizer = torch.optim.AdamW(
    [{"params": model.encoder.parameters(), "lr": 2e-5}, {"params": model.head.parameters(), "lr": 1e-2}]
)
strategy = STILPlus(model=model, optimizer=optimizer, train_mb_size=16, train_epochs=4, evaluator=None)

finished = []
for task, experience in enumerate(benchmark.train_stream):
    strategy.train(experience)
    finished.append(strategy.predict(test[task].tensors[0], task))

for task, then in enumerate(finished):
    x, y = test[task].tensors
    now = strategy.predict(x, task)
    accuracy, drift = (now.argmax(1) == y).float().mean(), (now - then).abs().max()
    print(f"Task {task}: accuracy {accuracy:.1%}, largest logit drift {drift:g}")
copies = len(finished) * sum(tensor.nbytes for tensor in model.state_dict().values())
print(f"STILPlus stores {strategy.inference_bytes() / 1e6:.0f} MB; a copy per task takes {copies / 1e6:.0f} MB")
