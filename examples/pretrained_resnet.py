"""STILPlus and OSNPlus on Split CIFAR-100, from an ImageNet ResNet-18. Needs: pip install ".[pretrained]"."""

import argparse

import timm
import torch
from avalanche.benchmarks import benchmark_from_datasets

from avalanche_ext import OSNPlus, STILPlus
from avalanche_ext.streams import cifar100

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", help="a folder with CIFAR-100; without it, the data is downloaded")
parser.add_argument("--tasks", type=int, default=3)
parser.add_argument("--samples", type=int, default=1000, help="training images per task, of 5,000")
parser.add_argument("--untrained", action="store_true", help="download no weights")
arguments = parser.parse_args()

benchmark = cifar100(arguments.data, arguments.tasks)
subsets = [part.dataset.subset(range(len(part.dataset))[: arguments.samples]) for part in benchmark.train_stream]
train_stream = benchmark_from_datasets(train=subsets).train_stream

for kind, options in ((STILPlus, {}), (OSNPlus, {"rho": 0, "mixup_weight": 0})):
    torch.manual_seed(0)
    resnet = timm.create_model("resnet18.a1_in1k", pretrained=not arguments.untrained, num_classes=10)
    model = torch.nn.Sequential(torch.nn.Upsample(size=64, mode="bilinear"), resnet)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    strategy = kind(model=model, optimizer=optimizer, train_mb_size=50, train_epochs=2, evaluator=None, **options)

    finished = []
    for task, (train, test) in enumerate(zip(train_stream, benchmark.test_stream, strict=True)):
        strategy.train(train)
        x, y, _ = test.dataset.collate_fn(list(test.dataset))
        finished.append((x, y, strategy.predict(x, task)))

    for task, (x, y, then) in enumerate(finished):
        now = strategy.predict(x, task)
        accuracy, drift = (now.argmax(1) == y).float().mean(), (now - then).abs().max()
        print(f"{kind.__name__}, task {task}: accuracy {accuracy:.1%}, largest logit drift {drift:g}")
    copies = len(finished) * sum(tensor.nbytes for tensor in model.state_dict().values())
    print(
        f"{kind.__name__} stores {strategy.inference_bytes() / 1e6:.0f} MB; a copy per task takes {copies / 1e6:.0f} MB"
    )
