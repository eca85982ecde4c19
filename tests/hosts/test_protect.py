"""A trained model is protected, learns new data, and stays one ordinary model."""

import copy
from functools import cache

import pytest
import torch
import torch.nn.functional as F
import transformers
from avalanche.models import IncrementalClassifier
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from torch.utils.data import Subset, TensorDataset

import avalanche_ext
from avalanche_ext import CUBER, DFGP, GPM, ONE, OSN, SGP, STIL, TRGP, WSN, OSNPlus, STILPlus, SupSup
from avalanche_ext.engine import imitation
from avalanche_ext.errors import InputError
from tests.helpers import FIXTURES, blobs, build, dataset, small_model, stream

pytestmark = [
    pytest.mark.filterwarnings("error::UserWarning:avalanche_ext", "ignore:No room is left"),
]
OLD = blobs(1, 300)
NEW = (blobs(2, 300)[0], OLD[1])


def fitted(model, x, y, loss=F.cross_entropy, steps=60):
    optimizer = torch.optim.Adam([p for p in model.train().parameters() if p.requires_grad], 0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()
    return model.eval()


@cache
def _knowing():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return fitted(small_model(heads=False), *OLD)


def knowing():
    return copy.deepcopy(_knowing())


def protected(kind=STIL, model=None, old=OLD[0], **options):
    strategy = build(kind, model or knowing(), **{"train_epochs": 5, **options})
    strategy.protect(old)
    return strategy


@torch.no_grad()
def accuracy(model, x, y):
    return float((model(x).argmax(1) == y).float().mean())


def with_lora(model):
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=4, target_modules=["0", "4", "6"]))


@pytest.mark.parametrize("kind", [STIL, GPM, SGP, DFGP, TRGP, CUBER])
@pytest.mark.parametrize("adapt", [lambda model: model, with_lora], ids=["all weights", "LoRA"])
def test_the_model_learns_the_new_and_keeps_the_old(kind, adapt):
    assert accuracy(fitted(adapt(knowing()), *NEW), *OLD) < 0.8
    strategy = protected(kind, adapt(knowing()).eval(), train_epochs=10)
    assert strategy.learn(TensorDataset(*NEW)) == 0
    assert min(accuracy(strategy.model, *OLD), accuracy(strategy.model, *NEW)) > 0.95
    assert strategy.finished_tasks() == [0]
    torch.testing.assert_close(strategy.model(OLD[0]), strategy.predict(OLD[0]))
    torch.testing.assert_close(strategy.export()(OLD[0]), strategy.predict(OLD[0]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_protect_and_learn_work_under_autocast(dtype):
    model = knowing()
    with torch.autocast("cpu", dtype):
        (strategy := protected(model=model, train_epochs=10)).learn(TensorDataset(*NEW))
    assert min(accuracy(strategy.model, *OLD), accuracy(strategy.model, *NEW)) > 0.95


FORMS = {
    "tensor": (OLD[0], None),
    "array": (OLD[0].numpy(), None),
    "list": (list(OLD[0]), None),
    "(x,)": (TensorDataset(OLD[0]), None),
    "(x, y)": (Subset(TensorDataset(*OLD), range(300)), None),
    "(x, text)": ([(x, "any") for x in OLD[0]], None),
    "indices and a collator": (range(300), lambda rows: OLD[0][rows]),
    "a collator that gives pairs": (TensorDataset(*OLD), lambda rows: tuple(map(torch.stack, zip(*rows, strict=True)))),
}


@pytest.mark.parametrize("form", FORMS)
def test_protect_needs_no_labels_and_changes_nothing(form):
    plain, model = protected(), knowing()
    strategy, parameters, state = build(STIL, model, train_epochs=5), list(model.parameters()), torch.get_rng_state()
    strategy.protect(*FORMS[form])
    torch.testing.assert_close(model.state_dict(), knowing().state_dict(), atol=0, rtol=0)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert not any(layer.training for layer in model.modules())
    assert torch.equal(state, torch.get_rng_state())
    for each in (plain, strategy):
        each.learn(TensorDataset(*NEW))
    assert torch.equal(plain.predict(OLD[0]), strategy.predict(OLD[0]))


def test_a_second_call_protects_more():
    def kept(calls):
        strategy = protected(old=OLD[0][OLD[1] == 0])
        for _ in range(calls - 1):
            strategy.protect(OLD[0][OLD[1] > 0])
        strategy.learn(TensorDataset(NEW[0], torch.zeros_like(OLD[1])))
        return accuracy(strategy.model, *OLD)

    assert kept(1) < 0.85 < 0.95 < kept(2)


def test_each_update_is_protected_in_turn():
    strategy, updates = protected(train_epochs=10), [blobs(seed, 300) for seed in (2, 3, 4)]
    for update in updates:
        strategy.learn(TensorDataset(*update))
    assert min(accuracy(strategy.model, *data) for data in (OLD, *updates)) > 0.9


def test_more_imitation_keeps_more_and_learns_less():
    def drift_and_loss(weight):
        strategy = protected(imitation=weight)
        strategy.learn(TensorDataset(*NEW))
        drift = (strategy.predict(OLD[0]).log_softmax(1) - knowing()(OLD[0]).log_softmax(1)).abs().mean()
        return drift, strategy.evaluate(TensorDataset(*NEW))["loss"]

    (weak_drift, weak_loss), (strong_drift, strong_loss) = drift_and_loss(0.03), drift_and_loss(30)
    assert strong_drift < weak_drift / 2
    assert strong_loss > weak_loss


@pytest.mark.parametrize("label", [3, 5])
@pytest.mark.parametrize("grows", [False, True], ids=["linear", "IncrementalClassifier"])
def test_a_new_class_gets_the_column_of_its_number(label, grows):
    model, x = knowing(), blobs(7, 100, classes=1)[0]
    if grows:
        head = IncrementalClassifier(24, 3, masking=False)
        head.classifier, model[-1] = model[-1], head
    strategy = protected(model=model)
    strategy.learn([(row, label) for row in x])
    assert strategy.classes() == list(range(label + 1))
    assert min(accuracy(strategy.model, *OLD), accuracy(strategy.model, x, label)) > 0.95


def test_a_stream_without_labels_updates_the_protected_model():
    strategy, (experience,) = protected(GPM, train_epochs=10), stream(dataset(*NEW))
    strategy.train(experience)
    assert min(accuracy(strategy.model.eval(), *OLD), accuracy(strategy.model, *NEW)) > 0.95


def test_real_outputs_are_held_by_their_squared_error():
    def drift(protects):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(12, 64), nn.ReLU(), nn.Linear(64, 2))
        before = fitted(model, OLD[0], OLD[0][:, :2], F.mse_loss)(OLD[0]).detach()
        strategy = build(GPM, model, criterion=nn.MSELoss(), train_epochs=10, energy=0.1)
        if protects:
            strategy.protect(OLD[0])
        strategy.learn(TensorDataset(NEW[0], NEW[0][:, :2] + 3))  # A softmax would not notice this shift.
        return F.mse_loss(strategy.predict(OLD[0]), before)

    assert drift(True) < drift(False) / 10


@pytest.mark.parametrize("adapt", [lambda model: model, with_lora], ids=["all weights", "LoRA"])
def test_in_an_own_loop_projection_acts_and_imitation_is_one_call(adapt):
    old = OLD[0] * (torch.arange(12) < 6)

    def drift_and_accuracy(imitates):
        model = adapt(knowing()).eval()
        before, strategy = model(old).detach(), protected(GPM, model, old, energy=1.0 - 0.5 * imitates)
        with strategy.learning(TensorDataset(*NEW)):
            fitted(model, *NEW, lambda *given: F.cross_entropy(*given) + (imitates and strategy.imitation_loss()), 150)
        return float((model(old).softmax(1) - before.softmax(1)).abs().mean()), accuracy(model, *NEW)

    (projected, without), (imitated, learnt) = drift_and_accuracy(False), drift_and_accuracy(True)
    assert projected < 1e-3
    assert without > accuracy(knowing(), *NEW) + 0.1
    assert (imitated < 0.05, learnt > 0.95) == (True, True)
    with pytest.raises(InputError, match="inside `learning`"):
        protected().imitation_loss()


def test_the_imitation_loss_is_zero_until_the_model_moves_and_leaves_the_modes_alone():
    strategy = protected()
    with pytest.warns(UserWarning, match="single step"), strategy.learning(TensorDataset(*NEW)):
        modes = [layer.training for layer in strategy.model.modules()]
        assert strategy.imitation_loss().abs() < 1e-5
        assert modes == [layer.training for layer in strategy.model.modules()]


def gpt2(vocabulary=40):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=vocabulary, n_embd=32, n_layer=1, n_head=2, initializer_range=0.3)
    return transformers.GPT2LMHeadModel(config).eval()


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("has_adapter", [False, True])
@pytest.mark.parametrize("widest", [100, 10], ids=["all logits", "the likeliest"])
def test_a_language_model(dtype, has_adapter, widest, monkeypatch, tmp_path):
    monkeypatch.setattr(imitation, "MAX_WIDTH", widest)
    monkeypatch.setattr(imitation, "LIKELIEST", 10)
    old = torch.randint(20, (64, 8), generator=torch.Generator().manual_seed(0))
    new = [{"input_ids": ids, "labels": ids} for ids in 20 + (torch.arange(64)[:, None] + torch.arange(8)) % 20]

    def drift_and_loss(protects):
        model = gpt2().to(dtype)
        before = model(old).logits.float().log_softmax(-1).detach()
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=4)) if has_adapter else model
        strategy = build(STIL, model, criterion=None, train_epochs=10)
        if protects:
            strategy.protect([{"input_ids": ids} for ids in old])
        first = strategy.evaluate(new)["loss"]
        strategy.learn(new)
        strategy.export().save_pretrained(tmp_path)
        loaded = (
            PeftModel.from_pretrained(gpt2().to(dtype), tmp_path) if has_adapter else model.from_pretrained(tmp_path)
        )
        after = loaded.eval()(old).logits.float().log_softmax(-1)
        torch.testing.assert_close(after, strategy.predict({"input_ids": old}).float().log_softmax(-1))
        return F.kl_div(after, before, log_target=True, reduction="sum"), strategy.evaluate(new)["loss"] / first

    (drift, loss), (plain_drift, _) = drift_and_loss(True), drift_and_loss(False)
    assert drift < plain_drift / 2
    assert loss < 0.9


def test_an_encoder_decoder_model_is_held_on_the_labels_that_it_is_given():
    torch.manual_seed(0)
    sizes = {"vocab_size": 30, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(decoder_start_token_id=0, **sizes))
    rows = [{"input_ids": ids, "labels": ids[:3]} for ids in blobs(0, shape="tokens")[0]]
    strategy = protected(model=model, old=rows, criterion=None, train_epochs=1)
    assert strategy.method._engine.imitation.state["samples"][1][0]["logits"].shape[1:] == (3, 30)
    with pytest.raises(InputError, match="needs `labels`"):
        strategy.protect([{"input_ids": row["input_ids"]} for row in rows])
    before = strategy.evaluate(new := [{"input_ids": row["input_ids"], "labels": row["labels"] * 0} for row in rows])
    strategy.learn(new)
    assert strategy.evaluate(new)["loss"] < before["loss"]


@pytest.mark.parametrize(("labels", "classes"), [(["pos", "mixed"], ["neg", "pos", "mixed"]), ([1, 2], [0, 1, 2])])
def test_a_model_keeps_the_classes_that_it_names(labels, classes):
    torch.manual_seed(0)
    sizes = {"vocab_size": 30, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(id2label={0: "neg", 1: "pos"}, intermediate_size=32, **sizes)
    x, y = blobs(0, shape="tokens", classes=2)
    strategy = protected(model=transformers.BertForSequenceClassification(config), old=[{"input_ids": i} for i in x])
    assert strategy.classes() == ["neg", "pos"]
    with pytest.raises(InputError, match="'Pos' must be spelt so"):
        strategy.learn([{"input_ids": x[0], "labels": "Pos"}])
    strategy.learn([{"input_ids": ids, "labels": labels[at]} for ids, at in zip(x, y, strict=True)])
    assert strategy.classes() == classes
    assert list(strategy.model.config.id2label.values()) == ["neg", "pos", str(labels[1])]


def test_a_saved_strategy_goes_on_alike_and_its_samples_stay_in_the_side_file(tmp_path):
    first, second, path = protected(), build(STIL, knowing(), train_epochs=5), tmp_path / "model.state"
    first.save(path)
    first.save(tmp_path / "served.state", inference_only=True)
    a_sample = OLD[0][0].numpy().tobytes()
    assert [file.name for file in tmp_path.iterdir() if a_sample in file.read_bytes()] == ["model.state.samples"]
    second.load(path)
    third = copy.deepcopy(first)
    for strategy in (first, second, third):
        assert strategy.learn(TensorDataset(*NEW)) == 0
        assert torch.equal(strategy.predict(OLD[0]), first.predict(OLD[0]))
    first.save(path)
    assert torch.equal(avalanche_ext.load(path, knowing())(OLD[0]), first.predict(OLD[0]))


def test_there_is_no_other_task_until_the_protected_one_is_forgotten():
    strategy = protected()
    with pytest.raises(InputError, match="takes no other task"):
        strategy.learn(TensorDataset(*NEW), "other")
    with pytest.raises(InputError, match="takes no other task"):
        strategy.train(stream(dataset(*NEW, 1)))
    strategy.learn([(row, 3) for row in NEW[0]])
    strategy.forget(0)
    torch.testing.assert_close(strategy.model.state_dict(), knowing().state_dict())
    assert not strategy.method._engine.imitation.state
    assert strategy.learn(TensorDataset(*NEW), "other") == "other"


@pytest.mark.parametrize("then", ["protect", "learn", "learn a new class"])
def test_a_change_that_the_user_makes_to_the_model_is_never_dropped(then, tmp_path):
    strategy, new = protected(optimizer=lambda parameters: torch.optim.SGD(parameters, 1e-9)), TensorDataset(*NEW)
    changed = fitted(strategy.model, *NEW)(NEW[0]).detach()
    assert strategy.evaluate(new)["accuracy"] == 1
    for call in (strategy.export, lambda: strategy.save(tmp_path / "state")):
        with pytest.raises(InputError, match="has changed since"):
            call()
    strategy.protect(new) if then == "protect" else strategy.learn(TensorDataset(NEW[0], NEW[1] + ("new" in then)))
    torch.testing.assert_close(strategy.export()(NEW[0])[:, :3], changed, atol=1e-4, rtol=0)


def test_under_a_loss_of_the_user_s_own_the_outputs_keep_their_width_and_their_values():
    def contrastive(outputs, ids):
        return F.mse_loss(F.cosine_similarity(outputs[:, None], outputs, -1), (ids[:, None] == ids).float())

    strategy, new = protected(criterion=contrastive), TensorDataset(NEW[0], NEW[1] + 100)
    before = strategy.evaluate(new)["loss"]
    strategy.learn(new)
    assert strategy.evaluate(new)["loss"] < before
    assert F.cosine_similarity(strategy.model(OLD[0]), knowing()(OLD[0])).mean() > 0.98


BAD = {
    "empty": ([], "at least one sample"),
    "too narrow": (torch.randn(30, 5), r"shape \(5,\)"),
    "ragged": ([torch.randn(12), torch.randn(11)], "collate_fn"),
    "text": (["some", "words"], "collate_fn"),
    "doubles": (OLD[0].double(), "float64"),
    "NaN": (OLD[0] / 0 * 0, "NaN"),
    "a generator": (iter(OLD[0]), "length"),
}


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("case", BAD)
def test_bad_samples_are_refused_and_change_nothing(case, is_first):
    strategy, twin = (build(STIL, knowing()) if is_first else protected() for _ in range(2))
    with pytest.raises(InputError, match=BAD[case][1]):
        strategy.protect(BAD[case][0])
    assert strategy.finished_tasks() == twin.finished_tasks()
    assert not strategy.model.training
    for each in (strategy, twin):
        each.protect(OLD[0])
        each.learn(TensorDataset(*NEW))
    assert torch.equal(strategy.predict(OLD[0]), twin.predict(OLD[0]))


@pytest.mark.parametrize(
    ("samples", "cause"),
    [
        ([], "at least one sample"),
        ([(torch.randn(5), 0)] * 4, r"shape \(5,\)"),
        ([(torch.randn(12), "cat")] * 4, "have no names"),
        ([(torch.randn(12), 50_000)] * 4, "from there on"),
    ],
)
def test_a_bad_update_is_refused_and_changes_nothing(samples, cause):
    strategy = protected()
    with pytest.raises(InputError, match=cause):
        strategy.learn(samples)
    assert torch.equal(strategy.model(OLD[0]), knowing()(OLD[0]))


@pytest.mark.parametrize("kind", [OSN, WSN, STILPlus, OSNPlus, SupSup, ONE])
def test_a_method_with_weights_per_task_names_one_that_can(kind):
    with pytest.raises(InputError, match="Use STIL or GPM"):
        protected(kind)


def test_what_is_not_one_model_is_refused():
    with pytest.raises(InputError, match="no router"):
        protected(infer_task=True)
    with pytest.raises(InputError, match="one head"):
        protected(model=small_model())
    strategy = build(GPM, knowing())
    for data in (OLD, NEW):
        strategy.learn(TensorDataset(*data))
    with pytest.raises(InputError, match="has 2 tasks"):
        strategy.protect(OLD[0])


def test_a_protected_model_in_format_4_opens_and_is_still_protected():
    strategy = build(STIL, small_model(heads=False), train_epochs=10)
    strategy.load(FIXTURES / "state-4-protected" / "STIL.state")
    assert accuracy(strategy.predict, *OLD) == 1
    strategy.learn(TensorDataset(*NEW))
    assert min(accuracy(strategy.predict, *OLD), accuracy(strategy.predict, *NEW)) > 0.95
