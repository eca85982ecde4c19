"""Two processes under DistributedDataParallel, with gloo on loopback."""

import os

import pytest
import torch
from avalanche.core import SupervisedPlugin
from avalanche.training import Naive
from torch import distributed, nn

from avalanche_ext import OSN, STILPlus
from avalanche_ext.core.tree import map_leaves
from avalanche_ext.errors import InputError, UnsafeModelError
from avalanche_ext.plugins import WSNPlugin
from avalanche_ext.store.file import load_tree
from tests.helpers import ALL, EXACT, accuracy, blobs, build, data_of, dataset, small_model, stream

CASES = {kind.__name__: (kind, {}) for kind in ALL} | {
    "backward": (STILPlus, {"backward_transfer": True}),
    "no labels": (STILPlus, {"infer_task": True, "router_size": 50}),
}


def tasks():
    """The last is the first again, so it has a parent. The shares are not equal."""
    return stream(*(dataset(*blobs(task % 2, 101, noise=1), task) for task in range(3)))


class Seen(SupervisedPlugin):
    def before_training_epoch(self, strategy, **kwargs):
        self.rows = []

    def before_forward(self, strategy, **kwargs):
        self.rows += strategy.mb_x[:, 0].tolist()


def learn(case, model, batch, seed):
    (kind, options), seen = CASES[case], Seen()
    strategy = build(kind, model, train_mb_size=batch, train_epochs=6, seed=seed, plugins=[seen], **options)
    x, logits = data_of(tasks()[0])[0], []
    for experience in tasks():
        strategy.train(experience)
        logits.append(strategy.predict(x, 0))
    mean = sum(accuracy(strategy, experience, task) for task, experience in enumerate(tasks())) / 3
    return strategy, {"accuracy": mean, "kept": torch.equal(logits[0], logits[-1]), "rows": seen.rows}


def refusal(work):
    with pytest.raises((InputError, UnsafeModelError)) as raised:
        work()
    return str(raised.value)


def run_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(rank)
    found = {}

    def model():
        return nn.parallel.DistributedDataParallel(small_model())

    for case in CASES:
        strategy, found[case] = learn(case, model(), 8, seed=f"rank {rank}" if case == "WSN" else None)
        strategy.save(folder / f"{case} {rank}")
    learn_with_uneven_rounding(model(), rank)
    found["other data"] = refusal(lambda: learn_other_data(model(), rank))
    plain_model = model()
    naive = Naive(model=plain_model, optimizer=torch.optim.Adam(plain_model.parameters()), plugins=[WSNPlugin()])
    found["plugin"] = refusal(lambda: naive.train(tasks()[0]))
    torch.save(found, folder / str(rank))
    distributed.destroy_process_group()


def learn_with_uneven_rounding(model, rank):
    """Each rank's backward pass gives other gradients, as a GPU's may. Training raises if the ranks then disagree."""
    model.module.body[0].weight.register_hook(lambda gradient: gradient * (1 + 50 * rank))
    build(OSN, model, shared_fraction=0.5).train(tasks()[:2])


def learn_other_data(model, rank):
    build(STILPlus, model).train(stream(dataset(*blobs(0), 0), dataset(*blobs(9 * rank), 1)))


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(run_rank, (folder,), nprocs=2)
    return folder, *(torch.load(folder / str(rank)) for rank in range(2))


def test_the_ranks_share_the_work_agree_and_learn_as_one_process_does(ranks):
    folder, first, second = ranks
    for case, (kind, options) in CASES.items():
        states = [load_tree(folder / f"{case} {rank}", torch.device("cpu"))[1] for rank in range(2)]
        assert map_leaves(states[0], plain) == map_leaves(states[1], plain), case
        rows = first[case]["rows"], second[case]["rows"]
        assert (len(rows[0]), len(rows[1]), len({*rows[0], *rows[1]})) == (51, 51, 101), case
        assert first[case]["accuracy"] > learn(case, small_model(), 16, 0)[1]["accuracy"] - 0.04, case
        assert first[case]["kept"] or kind not in EXACT or "backward_transfer" in options, case
    for found in (first, second):
        assert "weights differ at the start of task 1" in found["other data"]
        assert "use the strategy WSN" in found["plugin"]


def plain(leaf):
    return leaf.tolist() if torch.is_tensor(leaf) else leaf
