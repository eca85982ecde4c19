"""The engine needs no Avalanche strategy, and a part can reach neither a strategy nor the finished tasks."""

from dataclasses import FrozenInstanceError

import pytest
import torch
from avalanche.training.templates import SupervisedTemplate
from torch import nn

from avalanche_ext import WSN
from avalanche_ext.engine.attempt import Attempt
from avalanche_ext.engine.engine import Engine
from avalanche_ext.engine.optimizers import ParameterGroups
from avalanche_ext.engine.part import Part, PartList
from avalanche_ext.engine.runner import ModelRunner
from avalanche_ext.inspection.targets import Targets
from avalanche_ext.plugins import OSNPlugin, STILPlugin, STILPlusPlugin
from tests.helpers import blob_stream, blobs, dataset, small_model, trained

pytestmark = pytest.mark.filterwarnings("ignore::avalanche_ext.errors.NoRoomWarning")


class PlainLoop:
    """A host that takes 40 steps on a task's whole data."""

    seed, batch_sizes, length, has_own_loss, calls_model_directly = 0, (64, 64), (40, 40), False, True
    targets, rate_share = Targets(nn.CrossEntropyLoss()), 1

    def __init__(self, model, parts):
        self.model, self.optimizer = model, torch.optim.Adam(model.parameters(), 0.02)
        groups = ParameterGroups.of(model, self.optimizer, str)
        self.engine = Engine(ModelRunner(model, torch.device("cpu")), PartList(parts), groups, infer_task=False)
        self.engine.host = self

    def learn(self, label, x, y):
        engine, self.dataset, self.batch, self.position = self.engine, dataset(x, y), [x, y], (0, 0)
        engine.open(Attempt(label))
        engine.choose_data()
        engine.begin(pretrained=None)
        for step in range(1, 41):
            self.optimizer.zero_grad()
            engine.run(Part.before_step)
            self.outputs = engine.forward(self.batch)
            sum(engine.before_backward(self.optimizer), self.loss(self.batch, self.outputs, label)).backward()
            engine.run(Part.constrain_gradient)
            engine.run(Part.before_update)
            self.optimizer.step()
            with torch.no_grad():
                engine.run(Part.constrain_step)
            engine.run(Part.after_step)
            self.position = step, step
        engine.end_training()
        engine.commit()

    def prepared(self, batch):
        return batch

    def rows_of(self, task):
        return self.batch

    def outputs_of(self, task):
        return self.outputs

    def forward(self, batch, task, model=None):
        return (model or self.model)(batch[0])

    def loss(self, batch, outputs, task, model=None):
        return self.targets.criterion(outputs, batch[1])

    def schedule(self):
        return {}

    def mean_over_processes(self, value):
        return value

    def require_same_on_all_processes(self, moment, tensors):
        pass


@pytest.mark.parametrize("plugin", [STILPlugin, OSNPlugin, STILPlusPlugin])
def test_a_plain_loop_drives_the_engine(plugin):
    loop, tasks = PlainLoop(small_model(heads=False), plugin().parts()), [blobs(seed) for seed in range(3)]
    for label, (x, y) in enumerate(tasks):
        loop.learn(label, x, y)
    for label, (x, y) in enumerate(tasks):
        assert (loop.engine.finished.predict(x, label).argmax(1) == y).float().mean() > 0.95


def in_second_task(act):
    class Acting(Part):
        def begin(self, task):
            if task.earlier:
                act(task)

    trained(WSN, blob_stream((0, 1)), extra_parts=[Acting()], train_epochs=1)


def test_no_public_attribute_leads_from_the_task_to_the_strategy():
    def search(value, depth=0):
        assert not isinstance(value, SupervisedTemplate | Engine)
        if depth < 4 and type(value).__module__.startswith("avalanche_ext"):
            visited.append(type(value).__name__)
            for name in dir(value):
                if not name.startswith("_") and name not in ("batch", "outputs"):  # These two exist only in a step.
                    search(getattr(value, name), depth + 1)

    visited = []
    in_second_task(search)
    assert {"CurrentTask", "Passes", "Draft", "TaskData", "Store"} <= set(visited)


@pytest.mark.parametrize(
    "overwrite",
    [
        lambda task: setattr(task.draft, "finished", None),
        lambda task: setattr(task.draft.finished, "store", None),
        lambda task: setattr(task.store, "tasks", {}),
        lambda task: task.store.tasks.pop(0),
        lambda task: task.store.tasks[0].clear(),
        lambda task: task.store.shared.clear(),
    ],
)
def test_a_part_cannot_overwrite_the_finished_tasks(overwrite):
    with pytest.raises((AttributeError, FrozenInstanceError), match="setter|cannot assign|mappingproxy"):
        in_second_task(overwrite)
