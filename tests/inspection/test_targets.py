"""Every form of target trains and is scored, with task labels and without."""

import peft
import pytest
import torch
import transformers
from avalanche.training.plugins import EvaluationPlugin
from torch import nn

from avalanche_ext import ONE, STIL, STILPlus, load
from avalanche_ext.errors import DivergedError
from avalanche_ext.evaluation import ContinualMetrics
from avalanche_ext.streams import from_datasets
from tests.helpers import blobs, dataset, small_model, stream, trained

pytestmark = pytest.mark.filterwarnings("ignore::avalanche_ext.errors.NoRoomWarning")
SIZES = {"vocab_size": 12, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
IDS = torch.randint(2, 12, (2, 24, 5), generator=torch.Generator().manual_seed(0))


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=12, **sizes))


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))


def share(predicted, wanted):
    return float((predicted == wanted).float().mean())


# By name: the model, a sample's targets, and the accuracy on token ids, worked out from a model's own outputs.
CASES = {
    "as many tags as tokens": (
        lambda: transformers.BertForTokenClassification(transformers.BertConfig(num_labels=5, **SIZES)),
        lambda ids: {"labels": ids % 5},
        lambda model, ids: share(model(input_ids=ids).logits.argmax(2), ids % 5),
    ),
    "next token": (
        llama,
        lambda ids: {"labels": ids},
        lambda model, ids: share(model(input_ids=ids).logits[:, :-1].argmax(2), ids[:, 1:]),
    ),
    "prompt tuning": (
        lambda: peft.get_peft_model(llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)),
        lambda ids: {"labels": ids},
        lambda model, ids: share(model(input_ids=ids).logits[:, 3:-1].argmax(2), ids[:, 1:]),
    ),
    "translation": (
        t5,
        lambda ids: {"labels": ids[:3]},
        lambda model, ids: share(model(input_ids=ids, labels=ids[:, :3].clone()).logits.argmax(2), ids[:, :3]),
    ),
    "answer spans": (
        lambda: transformers.BertForQuestionAnswering(transformers.BertConfig(**SIZES)),
        lambda ids: {"start_positions": int(ids.argmin()), "end_positions": int(ids.argmax())},
        lambda model, ids: share(
            torch.stack(model(input_ids=ids).to_tuple()).argmax(2), torch.stack([ids.argmin(1), ids.argmax(1)])
        ),
    ),
}


def benchmark_of(case):
    tasks = [[{"input_ids": ids, **CASES[case][1](ids)} for ids in task] for task in IDS]
    return from_datasets(tasks, tasks)


@pytest.mark.parametrize("criterion", [None, nn.CrossEntropyLoss()], ids=["own loss", "default criterion"])
@pytest.mark.parametrize("case", CASES)
def test_text_models_train_and_get_their_true_accuracy(case, criterion):
    benchmark, model = benchmark_of(case), CASES[case][0]()
    strategy = STILPlus(
        model=model,
        optimizer=torch.optim.Adam(model.parameters(), 0.02),
        criterion=criterion,
        train_mb_size=8,
        train_epochs=3,
    )
    strategy.train(benchmark.train_stream)  # with Avalanche's default metrics
    by_default = strategy.eval(benchmark.test_stream)["Top1_Acc_Stream/eval_phase/test_stream/Task001"]
    strategy.plugins.append(evaluator := EvaluationPlugin(ContinualMetrics(), loggers=[]))
    strategy.eval(benchmark.test_stream)
    true = {task: CASES[case][2](strategy.export(task), IDS[task]) for task in (0, 1)}
    assert evaluator.metrics[0].rows[-1] == pytest.approx(true)
    assert by_default == pytest.approx((true[0] + true[1]) / 2)


@pytest.mark.parametrize(("kind", "options"), [(STIL, {}), (STILPlus, {"infer_task": True, "router_size": 32})])
@pytest.mark.parametrize("case", ["as many tags as tokens", "translation", "answer spans"])
def test_passes_on_inputs_alone_work_for_text_models(case, kind, options, tmp_path):
    benchmark = benchmark_of(case)
    strategy = trained(kind, benchmark.train_stream, CASES[case][0](), criterion=None, train_epochs=1, **options)
    strategy.eval(benchmark.test_stream)
    strategy.save(tmp_path / "state")
    x, task = {"input_ids": IDS[1]}, None if options else 1
    assert torch.equal(load(tmp_path / "state", CASES[case][0]())(x, task), strategy.predict(x, task))


@pytest.mark.parametrize("ignored", [-100, 255])
@pytest.mark.parametrize("heads", [False, True])
def test_ignored_samples_are_no_class_to_the_router_or_to_transfer(heads, ignored):
    def task(seed, first_class):
        x, y = blobs(seed, 120, first_class=first_class)
        return dataset(x, y.index_fill(0, torch.arange(0, 120, 2), ignored), 0)

    options = {"criterion": nn.CrossEntropyLoss(ignore_index=ignored), "infer_task": True, "router_size": 64}
    tasks = stream(task(0, 0), task(1, 3), task(0, 0))
    strategy = trained(
        STILPlus, tasks, small_model(heads, classes=6), backward_transfer=True, train_epochs=6, **options
    )
    x, y = blobs(1, first_class=3)
    assert share(strategy.predict(x).argmax(1), y) > 0.95
    assert all(0 in similar for similar in strategy.similar_tasks(2).values())


def test_a_batch_with_no_counted_target_is_no_divergence_but_a_nan_input_is():
    x, y = blobs(0, 12)
    y[3], model = -100, nn.Sequential(nn.Linear(12, 8), nn.ReLU(), nn.Linear(8, 3))
    strategy = trained(ONE, stream(dataset(x, y, 0)), model, train_mb_size=1, train_epochs=10)
    assert share(strategy.predict(x, 0).argmax(1), y) == pytest.approx(11 / 12)
    x[5, 0] = torch.nan
    with pytest.raises(DivergedError):
        strategy.train(stream(dataset(x, y, 1)))
