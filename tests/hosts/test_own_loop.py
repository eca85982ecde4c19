"""`learning`: the user's own loop or a Trainer takes the steps, and the method still protects and stores."""

import copy
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import TensorDataset

from avalanche_ext import GPM, ONE, OSN, STIL, WSN, STILPlus, load
from avalanche_ext.errors import InputError
from tests.helpers import ALL, APPROXIMATE, EXACT, MODELS, blob_stream, blobs, build, same_predictions, small_model

pytestmark = [
    pytest.mark.filterwarnings("ignore::avalanche_ext.errors.NoRoomWarning"),
    pytest.mark.filterwarnings("ignore:Your own loop shows"),
]
TASKS = {"a": blobs(0), "b": blobs(1, classes=12, noise=0.2), "c": blobs(2, classes=2)}
STEPS = 40


def own_loop(model, x, y, optimizer=None, scaler=None, label=None):
    """With two batches per step, clipping, and mixed precision if there is a scaler."""
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 0.02)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for _ in range(STEPS):
        optimizer.zero_grad()
        for rows in torch.arange(len(x)).chunk(2):
            with torch.autocast("cpu", enabled=scaler.is_enabled()):
                logits = model(x[rows]) if label is None else model(x[rows], label)
            scaler.scale(nn.functional.cross_entropy(logits.float(), y[rows]) / 2).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()


def accuracy(strategy, name):
    x, y = TASKS[name]
    return float((strategy.predict(x, name).argmax(1) == y).float().mean())


@pytest.mark.parametrize("head", MODELS)
@pytest.mark.parametrize("kind", ALL)
def test_tasks_are_learnt_and_protected_under_an_optimizer_that_was_built_beforehand(kind, head, tmp_path):
    strategy, logits = build(kind, MODELS[head]()), {}
    optimizer = torch.optim.AdamW(strategy.model.parameters(), 0.02)
    for label, (name, (x, y)) in enumerate(TASKS.items()):
        with strategy.learning(TensorDataset(x, y), task=name, steps=STEPS):
            scaler = torch.amp.GradScaler("cpu") if name == "c" else None
            own_loop(strategy.model, x, y, optimizer, scaler, label if head == "multi" else None)
        logits[name] = strategy.predict(x, name)
    assert min(accuracy(strategy, name) for name in TASKS) > 0.85
    assert kind in APPROXIMATE or all(torch.equal(strategy.predict(TASKS[n][0], n), logits[n]) for n in TASKS)
    strategy.save(tmp_path / "state")
    assert torch.equal(load(tmp_path / "state", MODELS[head]())(x, "c"), logits["c"])


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 3))


@pytest.mark.parametrize("kind", [GPM, STIL, WSN, OSN, STILPlus])
def test_the_same_steps_give_the_weights_that_our_own_loop_gives(kind):
    options = {"rho": 0, "mixup_weight": 0, "shared_fraction": 1} if kind is OSN else {}
    options |= {"blend": False} if kind is STILPlus else {}
    options |= {"train_mb_size": 64, "train_epochs": STEPS}
    # Under Adam, a projecting method also corrects its weights after each epoch, which a user's loop does not show.
    new_optimizer = partial(torch.optim.SGD, lr=0.1) if kind in (GPM, STIL) else partial(torch.optim.Adam, lr=0.01)
    ours, theirs = (build(kind, mlp(), new_optimizer, **options) for _ in range(2))
    for name, (x, y) in {"a": blobs(0), "b": blobs(1)}.items():
        ours.learn(TensorDataset(x, y), name)
        with theirs.learning(TensorDataset(x, y), name, STEPS):
            optimizer = new_optimizer(theirs.model.parameters())
            for _ in range(STEPS):
                optimizer.zero_grad()
                nn.functional.cross_entropy(theirs.model(x), y).backward()
                optimizer.step()
    for name in "ab":
        expected = ours.predict(x, name)
        assert (theirs.predict(x, name) - expected).norm() < 0.01 * expected.norm()


def test_an_exception_undoes_the_task_and_leaves_no_hook():
    strategy, untouched = build(WSN, mlp()), build(WSN, mlp())
    for each in (strategy, untouched):
        each.learn(TensorDataset(*TASKS["a"]), "a")
    with pytest.raises(KeyboardInterrupt), strategy.learning(TensorDataset(*TASKS["b"]), "b", STEPS):
        own_loop(strategy.model, *TASKS["b"])
        raise KeyboardInterrupt
    assert (
        strategy.finished_tasks() == ["a"]
        and not register_optimizer_step_pre_hook.__globals__["_global_optimizer_pre_hooks"]
    )
    for each in (strategy, untouched):
        each.learn(TensorDataset(*TASKS["c"]), "c")
    assert same_predictions(strategy, untouched, "ac")


@pytest.mark.parametrize("other", ["learn", "learning", "forget"])
def test_one_task_is_open_at_a_time(other):
    strategy, data = build(ONE, mlp()), TensorDataset(*TASKS["a"])
    strategy.learn(data, "first")
    with strategy.learning(data, "a"):
        with pytest.raises(InputError, match="block is still open|while it trains"):
            getattr(strategy, other)("first" if other == "forget" else data).__enter__()
        own_loop(strategy.model, *TASKS["a"])
    assert strategy.finished_tasks() == ["first", "a"] and accuracy(strategy, "a") == 1


@pytest.mark.parametrize(
    ("kind", "options", "steps", "message"),
    [
        (OSN, {"rho": 0.05}, STEPS, r"without OSN's Eq. 8 and 9 \(rho=0.*train it with learn"),
        (STILPlus, {}, STEPS, "without imitating a related task"),
        (STIL, {"patience": 2}, STEPS, "without early stopping"),
        (WSN, {}, None, "how many optimizer steps"),
        (STIL, {}, None, None),
    ],
)
def test_the_user_is_told_what_cannot_run_in_their_loop(kind, options, steps, message):
    strategy, data = build(kind, mlp(), train_epochs=8, **options), TensorDataset(*TASKS["a"])
    strategy.learn(data)
    told = pytest.warns(UserWarning, match=message) if message else warnings.catch_warnings(action="error")
    with told, strategy.learning(data, steps=steps):
        own_loop(strategy.model, *TASKS["a"])
    assert strategy.finished_tasks() == [0, 1]


SIZES = {"vocab_size": 12, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
IDS = torch.randint(2, 12, (96, 4), generator=torch.Generator().manual_seed(0))


def classifier(classes=2):
    torch.manual_seed(0)
    config = transformers.BertConfig(num_labels=classes, initializer_range=0.3, hidden_dropout_prob=0, **SIZES)
    return peft.get_peft_model(transformers.BertForSequenceClassification(config), peft.LoraConfig(task_type="SEQ_CLS"))


def texts(words):
    ids = torch.arange(len(IDS)) % len(words)
    return [
        {"input_ids": row.index_fill(0, torch.arange(3), 2 + at), "labels": words[at]}
        for row, at in zip(IDS, ids.tolist(), strict=True)
    ]


@pytest.mark.parametrize("kind", [STILPlus, STIL])
def test_a_trainer_learns_text_labels_with_accumulation_in_bfloat16(kind, tmp_path):
    strategy, customers = build(kind, classifier()), {"acme": ["yes", "no", "maybe"], "zed": ["up", "down"]}
    for name, words in customers.items():
        sizes = {"per_device_train_batch_size": 12, "gradient_accumulation_steps": 2, "max_steps": 30}
        quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
        arguments = transformers.TrainingArguments(tmp_path, learning_rate=0.05, bf16=True, **sizes, **quiet)
        with strategy.learning(texts(words), name, steps=30) as numbered:
            assert strategy.classes(name) == sorted(words)
            transformers.Trainer(strategy.model, arguments, train_dataset=numbered).train()
    strategy.save(tmp_path / "state", inference_only=True)
    module = load(tmp_path / "state", classifier())
    for name, words in customers.items():
        columns = module({"input_ids": torch.stack([row["input_ids"] for row in texts(words)])}, name).argmax(1)
        right = [
            module.classes(name)[column] == row["labels"] for column, row in zip(columns, texts(words), strict=True)
        ]
        assert sum(right) > 0.9 * len(right)
    assert module.export("acme").config.id2label == {0: "maybe", 1: "no", 2: "yes"}


@pytest.mark.parametrize(("kind", "options"), [(STILPlus, {}), (WSN, {"density": 0.05})])
def test_adapters_that_exist_already_become_tasks_and_damage_is_reported(kind, options):
    strategy, x = build(kind, classifier(), pretrained=True, **options), {"input_ids": IDS}
    data = [{"input_ids": row, "labels": at % 2} for at, row in enumerate(IDS)]
    for seed in range(2):
        adapter = classifier().eval()
        torch.manual_seed(seed + 1)
        for parameter in adapter.parameters():
            nn.init.normal_(parameter, std=0.2) if parameter.requires_grad else None
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            with strategy.learning(data, f"adapter {seed}"):
                peft.set_peft_model_state_dict(strategy.model, peft.get_peft_model_state_dict(adapter))
        wanted = adapter(**x).logits
        change = (strategy.predict(x, f"adapter {seed}") - wanted).square().mean().sqrt() / wanted.std()
        assert (change < 0.25) == (kind is STILPlus) == (not any("Storing has changed" in str(w.message) for w in said))


def language_model(kind):
    torch.manual_seed(0)
    if kind == "CAUSAL_LM":
        base = transformers.LlamaForCausalLM(transformers.LlamaConfig(eos_token_id=0, initializer_range=0.3, **SIZES))
    else:
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
        base = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=12, dropout_rate=0, **sizes))
    return peft.get_peft_model(base, peft.LoraConfig(task_type=kind, target_modules="all-linear"))


@pytest.mark.parametrize("kind", ["CAUSAL_LM", "SEQ_2_SEQ_LM"])
def test_generate_gives_each_tasks_tokens_from_many_threads_without_copying_frozen_weights(kind, tmp_path):
    strategy = build(STILPlus, language_model(kind), criterion=None, pretrained=True, train_epochs=6)
    for name, token in {"fives": 5, "nines": 9}.items():
        rows = [row.index_fill(0, torch.arange(1, 4), token) for row in IDS]
        strategy.learn([{"input_ids": row, "labels": row if kind == "CAUSAL_LM" else row[1:]} for row in rows], name)
    strategy.save(tmp_path / "state", inference_only=True)
    module, prompt = (
        load(tmp_path / "state", model := language_model(kind)),
        {"input_ids": IDS[:3, :1], "max_new_tokens": 3},
    )
    expected = {name: module.export(name).generate(**prompt) for name in module.finished_tasks()}
    assert not torch.equal(*expected.values())
    with ThreadPoolExecutor(4) as threads:
        assert all(
            threads.map(lambda name: torch.equal(module.generate(**prompt, task=name), expected[name]), [*expected] * 6)
        )
    exported, before = module.export("fives"), copy.deepcopy(model.state_dict())
    frozen = [each.get_input_embeddings().weight for each in (model, exported)]
    assert len({torch._C._data_address(weight) for weight in frozen}) == 1
    exported.merge_and_unload()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(module.generate(**prompt, task="fives"), expected["fives"])


@pytest.mark.parametrize("kind", ["CAUSAL_LM", "SEQ_2_SEQ_LM"])
def test_generate_finds_each_prompts_task_whatever_its_batch(kind, tmp_path):
    options = {"pretrained": True, "train_epochs": 6, "infer_task": True, "router_size": 100}
    strategy = build(STILPlus, language_model(kind), criterion=None, **options)
    for name, (first, token) in {"fives": (2, 5), "nines": (7, 9)}.items():
        rows = [torch.tensor([first, first + at % 2, token, token, token]) for at in range(len(IDS))]
        strategy.learn([{"input_ids": row, "labels": row if kind == "CAUSAL_LM" else row[2:]} for row in rows], name)
    strategy.save(tmp_path / "state")
    module, ids = (
        load(tmp_path / "state", language_model(kind)),
        torch.tensor([[0, 7, 7, 9], [2, 2, 5, 5], [7, 8, 9, 9]]),
    )
    rest = {"attention_mask": (ids > 0).long(), "max_new_tokens": 2, "min_new_tokens": 2, "pad_token_id": 0}
    for beams in ({}, {"num_beams": 2, "num_return_sequences": 2}):
        fives, nines = (module.generate(input_ids=ids, task=t, **rest, **beams).chunk(3) for t in ("fives", "nines"))
        assert not any(map(torch.equal, fives, nines))
        assert torch.equal(module.generate(ids, **rest, **beams), torch.cat([nines[0], fives[1], nines[2]]))
    assert torch.equal(*(module.generate(input_ids=ids[1:2], max_new_tokens=2, task=t) for t in (None, "fives")))


def test_a_model_that_computes_its_own_loss_learns_ever_more_classes_and_then_a_regression():
    strategy = build(STILPlus, classifier(1), criterion=None, train_epochs=1)
    # Python floats are collated as float64, which torch 2.6's squared error refuses beside float32 outputs.
    reals = list(torch.tensor([0.5, 2.5])) if torch.__version__ < "2.7" else [0.5, 2.5]
    for words in (["a", "b"], list("abcde"), reals):
        strategy.learn(texts(words))
    assert [strategy.predict({"input_ids": IDS}, task).shape[1] for task in range(3)] == [2, 5, 1]


@pytest.mark.parametrize("kind", [WSN, OSN, STILPlus])
def test_steps_are_counted_alike_however_the_optimizers_change(kind):
    def logits(optimizers_at):
        strategy, (x, y) = build(kind, mlp(), **({"rho": 0, "mixup_weight": 0} if kind is OSN else {})), TASKS["a"]
        with strategy.learning(TensorDataset(x, y), "a", STEPS):
            for step in range(STEPS):
                if step in optimizers_at:
                    optimizer = torch.optim.SGD(strategy.model.parameters(), 0.1)
                optimizer.zero_grad()
                nn.functional.cross_entropy(strategy.model(x), y).backward()
                optimizer.step()
        return strategy.predict(x, "a")

    assert torch.equal(logits([0]), logits([0, 2])) and torch.equal(logits([0]), logits(range(STEPS)))


def test_a_step_inside_the_backward_pass_is_refused_before_it_moves_anything():
    strategy, (x, y) = build(STILPlus, mlp()), TASKS["a"]
    with pytest.raises(InputError, match="inside the backward pass"), strategy.learning(TensorDataset(x, y), "a", 1):
        weight = strategy.model[0].weight
        weight.register_post_accumulate_grad_hook(lambda _: torch.optim.SGD([weight], 0.1).step())
        nn.functional.cross_entropy(strategy.model(x), y).backward()


@pytest.mark.parametrize("reads_text", [False, True])
def test_a_text_column_reaches_only_a_collator_that_can_take_it(reads_text):
    def collate(rows):
        if reads_text:
            return {
                "input_ids": IDS[[int(row["text"]) for row in rows]],
                "labels": torch.tensor([row["labels"] for row in rows]),
            }
        return {key: torch.stack([torch.as_tensor(row[key]) for row in rows]) for key in rows[0]}

    rows = [row | {"text": str(at)} for at, row in enumerate(texts(["yes", "no"]))]
    assert build(STILPlus, classifier(), train_epochs=1).learn(rows, "a", collate) == "a"


def unfreezing_loop(strategy, task, thaw_at, how="requires_grad"):
    """Trains the head alone for `thaw_at` steps, and then all weights. Returns the task's inputs and labels."""
    x, y = blobs(task, 96)
    body = list(strategy.model[:-1].parameters())
    strategy.model[:-1].requires_grad_(thaw_at is None)
    with strategy.learning(TensorDataset(x, y), task, steps=40):
        optimizer = torch.optim.Adam((strategy.model[-1] if how == "group" else strategy.model).parameters(), 0.01)
        for step in range(40):
            if step == thaw_at:
                strategy.model.requires_grad_(True)
                if how == "group":
                    optimizer.add_param_group({"params": body})
            optimizer.zero_grad()
            nn.functional.cross_entropy(strategy.model(x), y).backward()
            optimizer.step()
    return x, y


@pytest.mark.parametrize("kind", [STIL, GPM, STILPlus])
@pytest.mark.parametrize(("thaw_at", "how"), [(5, "requires_grad"), (5, "group"), (38, "requires_grad")])
def test_layers_that_thaw_in_the_first_task_are_treated_like_the_others(kind, thaw_at, how, tmp_path):
    thawing, plain, loaded = (build(kind, small_model(heads=False)) for _ in range(3))
    data = [unfreezing_loop(thawing, task, thaw_at, how) for task in range(3)]
    for task in range(3):
        unfreezing_loop(plain, task, None)
    assert thawing.method._engine.plan["roles"] == plain.method._engine.plan["roles"]
    assert thawing.inference_bytes() < 1.2 * plain.inference_bytes()
    assert (thawing.predict(data[0][0], 0).argmax(1) == data[0][1]).float().mean() > 0.9
    thawing.save(tmp_path / "state")
    loaded.load(tmp_path / "state")
    assert same_predictions(thawing, loaded, range(3))


@pytest.mark.parametrize("kind", [*EXACT, *APPROXIMATE])
def test_layers_that_thaw_in_a_later_task_are_learnt_and_copied_and_change_no_earlier_task(kind):
    strategy = build(kind, small_model(heads=False))
    first, _ = unfreezing_loop(strategy, 0, thaw_at=40)
    before, weight = strategy.predict(first, 0), strategy.model[4].weight.detach().clone()
    with pytest.warns(UserWarning, match="4.weight was frozen when the first task began"):
        x, y = unfreezing_loop(strategy, 1, thaw_at=5)
    assert not torch.allclose(strategy.export(1)[4].weight, weight, atol=0.01)
    assert (strategy.predict(x, 1).argmax(1) == y).float().mean() > 0.9
    assert torch.equal(strategy.predict(first, 0), before)


def test_a_thawed_layer_counts_towards_task_bytes():
    strategy = build(STILPlus, small_model(heads=False), task_bytes=2500)
    unfreezing_loop(strategy, 0, thaw_at=40)
    with pytest.warns(UserWarning, match="whole copy"), pytest.raises(InputError, match="task_bytes=2500 is too few"):
        unfreezing_loop(strategy, 1, thaw_at=5)


def test_one_network_refuses_to_thaw_a_layer_whose_old_inputs_it_never_saw():
    strategy, (first, second) = build(GPM, small_model(heads=False)), blob_stream(labels=(0, 0))
    strategy.model[0].requires_grad_(False)
    strategy.train(first)
    strategy.model[0].requires_grad_(True)
    with pytest.raises(InputError, match=r"0\.weight was frozen in the first experience"):
        strategy.train(second)


@pytest.mark.parametrize("kind", [WSN, OSN, STIL, GPM])
def test_a_layer_that_is_frozen_on_the_way_stays_as_it_is(kind):
    strategy = build(kind, small_model(heads=False))
    (x, y), layer = blobs(0), strategy.model[0]
    with strategy.learning(TensorDataset(x, y), steps=60):
        optimizer = torch.optim.Adam(strategy.model.parameters(), 0.01)
        for step in range(60):
            if step == 20:
                before = layer.weight.requires_grad_(False).clone()
            optimizer.zero_grad()
            nn.functional.cross_entropy(strategy.model(x), y).backward()
            optimizer.step()
    torch.testing.assert_close(strategy.export(0)[0].weight, before)
