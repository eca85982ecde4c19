"""Hugging Face, timm and PEFT models as they come, tiny and untrained."""

import pytest
import timm
import torch
import transformers
from avalanche.evaluation.metrics import accuracy_metrics, loss_metrics
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from torch.utils.data import TensorDataset, default_collate

from avalanche_ext import GPM, OSN, STIL, STILPlus, load
from avalanche_ext.errors import InputError, StateFileError
from avalanche_ext.evaluation import ContinualMetrics
from avalanche_ext.plugins import STILPlusPlugin
from avalanche_ext.streams import from_datasets
from tests.helpers import ALL, EXACT, blobs, build, store_of, trained

pytestmark = pytest.mark.filterwarnings("ignore::avalanche_ext.errors.NoRoomWarning", "ignore:fan_in_fan_out")
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *map(str, range(95))]
TOKENIZER = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)})
PAD = transformers.DataCollatorWithPadding(TOKENIZER)


def bert(seed=0, dtype=torch.float32):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    config = transformers.BertConfig(vocab_size=100, num_labels=3, initializer_range=0.2, **sizes)
    return transformers.BertForSequenceClassification(config).to(dtype)


def lora(base=None):
    return get_peft_model(base or bert(), LoraConfig(task_type="SEQ_CLS", r=4))


def gpt2():
    torch.manual_seed(0)
    sizes = {"vocab_size": 100, "n_embd": 32, "n_layer": 1, "n_head": 2, "bos_token_id": 2, "eos_token_id": 3}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(initializer_range=0.1, **sizes))


def sentences(task, first_class=0, classes=3):
    """Of different lengths. Each task has words of its own."""
    x, y = blobs(task, 48, "tokens", classes)
    rows = enumerate(zip((x + 5 + 30 * task).tolist(), y.tolist(), strict=True))
    return [{"input_ids": ids[: 4 + index % 4 // 2 * 2], "label": label + first_class} for index, (ids, label) in rows]


def text_stream(tasks=2, collate=PAD):
    parts = [sentences(task) for task in range(tasks)]
    return from_datasets(parts, parts, collate)


def inputs(samples):
    return PAD([{"input_ids": sample["input_ids"]} for sample in samples])


def evaluator(*metrics):
    return EvaluationPlugin(*metrics, ContinualMetrics(), loggers=[])


@pytest.mark.parametrize("model", [bert, lora])
@pytest.mark.parametrize("kind", ALL)
def test_a_classifier_trains_on_padded_dicts_and_is_served(kind, model, tmp_path):
    benchmark, x = text_stream(), inputs(sentences(0))
    strategy = build(kind, model(), evaluator=evaluator(accuracy_metrics(experience=True)), train_epochs=5)
    strategy.train(benchmark.train_stream[0])
    before = strategy.predict(x, 0)
    strategy.train(benchmark.train_stream[1])
    results = strategy.eval(benchmark.test_stream)
    theirs = [value for name, value in results.items() if name.startswith("Top1")]
    assert sum(theirs) / 2 == pytest.approx(results["ACC"]) and results["ACC"] > 0.6
    assert kind not in EXACT or torch.equal(strategy.predict(x, 0), before)
    strategy.save(tmp_path / "state")
    assert torch.equal(load(tmp_path / "state", model())(x, 0), strategy.predict(x, 0))


@pytest.mark.parametrize("criterion", [nn.CrossEntropyLoss(), None])
@pytest.mark.parametrize("form", ["one dict", "a dict of inputs", "a tuple of inputs"])
def test_the_plugin_takes_each_form_of_batch_and_of_loss(form, criterion):
    def collate(samples):
        x = PAD(samples)
        y, tasks = x.pop("labels"), x.pop("targets_task_labels")
        return [dict(x) if form == "a dict of inputs" else (x["input_ids"], x["attention_mask"]), y, tasks]

    benchmark, model = text_stream(collate=PAD if form == "one dict" else collate), lora()
    options = {"train_mb_size": 16, "train_epochs": 5, "plugins": [STILPlusPlugin()], "evaluator": evaluator()}
    strategy = Naive(model=model, optimizer=torch.optim.Adam(model.parameters(), 0.01), criterion=criterion, **options)
    strategy.train(benchmark.train_stream)
    assert strategy.eval(benchmark.test_stream)["ACC"] > 0.8


def test_a_task_exports_as_an_ordinary_adapter(tmp_path):
    strategy, x = trained(STILPlus, text_stream().train_stream, lora()), inputs(sentences(0))
    strategy.export(0).save_pretrained(tmp_path)
    assert torch.equal(PeftModel.from_pretrained(bert(), tmp_path)(**x).logits, strategy.predict(x, 0))


@pytest.mark.parametrize("kind", [STILPlus, STIL, OSN])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_frozen_weights_are_in_memory_once_and_a_file_can_name_them(kind, dtype, tmp_path):
    def model(seed=0):
        base = bert(seed, dtype)
        torch.manual_seed(next(draws))
        base.classifier.reset_parameters()  # as from_pretrained leaves a new head
        return lora(base)

    draws = iter(range(9))
    first, second, third = text_stream(3).train_stream
    strategy, x = trained(kind, [first, second], model(), pretrained=True), inputs(sentences(0))
    strategy.save(tmp_path / "whole", inference_only=True, frozen_weights=True)
    strategy.save(tmp_path / "small", inference_only=True)
    strategy.save(tmp_path / "resumable", frozen_weights=False)
    frozen = {name: p for name, p in strategy.model.named_parameters() if not p.requires_grad}
    stored = store_of(strategy).values(0)
    assert all(torch._C._data_address(p) == torch._C._data_address(stored[name]) for name, p in frozen.items())
    saved = (tmp_path / "whole").stat().st_size - (tmp_path / "small").stat().st_size
    assert saved > 0.95 * sum(p.nbytes for p in frozen.values())
    assert torch.equal(load(tmp_path / "small", model())(x, 0), strategy.predict(x, 0))
    with pytest.raises(StateFileError, match=r"others for \S*word_embeddings.weight"):
        load(tmp_path / "small", model(seed=1))
    resumed = build(kind, model(), pretrained=True)
    resumed.load(tmp_path / "resumable")
    for each in (strategy, resumed):
        each.train(third)
    assert torch.equal(resumed.predict(x, 2), strategy.predict(x, 2))


def test_writing_to_a_frozen_weight_changes_no_finished_task():
    first, second = text_stream().train_stream
    strategy, x = trained(STILPlus, [first], lora()), inputs(sentences(0))
    before = strategy.predict(x, 0)
    strategy.model.base_model.model.bert.pooler.dense.weight.data.mul_(2)
    assert torch.equal(strategy.predict(x, 0), before)
    strategy.train(second)
    assert torch.equal(strategy.predict(x, 0), before)


class Packed(nn.Parameter):
    """As bitsandbytes' weights: whole numbers, with their scale as an attribute."""


class PackedLinear(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = Packed(torch.randint(-99, 99, (16, 12), dtype=torch.int8), requires_grad=False)
        self.weight.scale = 0.01

    def forward(self, x):
        return x @ (self.weight.scale * self.weight.T)


def test_quantized_frozen_weights_stay_the_models_own(tmp_path):
    def model(seed=0):
        torch.manual_seed(seed)
        return nn.Sequential(PackedLinear(), nn.Linear(16, 3))

    parts = [TensorDataset(*blobs(seed)) for seed in range(2)]
    strategy, (x, y) = trained(STILPlus, from_datasets(parts, parts).train_stream, model()), blobs(0)
    strategy.save(tmp_path / "state")
    assert (load(tmp_path / "state", model())(x, 0).argmax(1) == y).float().mean() > 0.9
    with pytest.raises(StateFileError, match="other logits"):
        load(tmp_path / "state", model(1))


def counting(step, count=48):
    return [{"input_ids": [5 + 30 * step + (start + at) % 8 for at in range(5 + start % 3)]} for start in range(count)]


@pytest.mark.parametrize("infer_task", [False, True])
@pytest.mark.parametrize("kind", [STILPlus, STIL])
def test_a_language_model_computes_its_own_loss(kind, infer_task):
    parts = [counting(0), counting(1)]
    benchmark = from_datasets(parts, parts, transformers.DataCollatorForLanguageModeling(TOKENIZER, mlm=False))
    options = {"infer_task": infer_task, "router_size": 100, "criterion": None, "train_epochs": 30}
    strategy = trained(kind, benchmark.train_stream, gpt2(), evaluator=evaluator(loss_metrics(stream=True)), **options)
    results = strategy.eval(benchmark.test_stream)
    assert results["ACC"] > 0.9 and 0 < next(v for name, v in results.items() if name.startswith("Loss")) < 1
    prompt = torch.tensor([[5, 6, 7]])
    assert strategy.export(0).generate(prompt, max_new_tokens=3, pad_token_id=0).tolist() == [[5, 6, 7, 8, 9, 10]]


@pytest.mark.parametrize("kind", [GPM, STIL])
def test_gpt2s_dense_layers_are_projected(kind):
    parts, name = [counting(0, 3), counting(1, 3)], "transformer.h.0.mlp.c_proj.weight"
    first, second = from_datasets(
        parts, parts, transformers.DataCollatorForLanguageModeling(TOKENIZER, False)
    ).train_stream
    strategy, x = trained(kind, [first], gpt2(), criterion=None, energy=1), {"input_ids": torch.tensor([[5, 6, 7]])}
    before, weight = strategy.predict(x, 0), store_of(strategy).shared[name]
    strategy.train(second)
    assert (store_of(strategy).shared[name] - weight).abs().max() > 0.01
    torch.testing.assert_close(strategy.predict(x, 0), before, atol=0.02, rtol=0)


def test_the_task_is_inferred_from_pretrained_features_whatever_the_padding():
    parts = [sentences(0, classes=2), sentences(1, 2, classes=1)]
    strategy = trained(
        STILPlus,
        from_datasets(parts, parts, PAD).train_stream,
        lora(),
        infer_task=True,
        router_size=300,
        pretrained=True,
    )
    samples = parts[0] + parts[1]
    assert strategy.predict(inputs(samples)).argmax(1).tolist() == [sample["label"] for sample in samples]
    padded, alone = (strategy.method._finished.features(inputs(some))[0] for some in (samples, samples[:1]))
    torch.testing.assert_close(padded, alone, atol=1e-4, rtol=0)


def test_a_timm_model_with_lora():
    torch.manual_seed(0)
    vit = timm.models.VisionTransformer(img_size=8, patch_size=4, embed_dim=16, depth=1, num_heads=2, num_classes=3)
    model = get_peft_model(vit, LoraConfig(r=4, target_modules=["qkv", "proj"], modules_to_save=["head"]))
    parts = [TensorDataset(*blobs(seed, shape=(3, 8, 8))) for seed in range(2)]
    benchmark = from_datasets(parts, parts)
    strategy = trained(STILPlus, benchmark.train_stream, model, evaluator=evaluator(), train_epochs=6)
    assert strategy.eval(benchmark.test_stream)["ACC"] > 0.9


@pytest.mark.parametrize(
    ("change", "criterion", "message"),
    [
        ({"y": 0}, nn.CrossEntropyLoss(), "targets under 'labels'"),
        ({"labels": 0, "text": "a"}, nn.CrossEntropyLoss(), "'text' is no tensor"),
        ({"labels": 0}, None, "must return its loss"),
    ],
)
def test_a_batch_or_a_loss_that_is_missing_something_is_named(change, criterion, message):
    class Model(nn.Linear):
        def forward(self, x, labels=None):
            return super().forward(x)

    parts = [[{"x": torch.randn(4), **change}] * 8]
    with pytest.raises(InputError, match=message):
        trained(STILPlus, from_datasets(parts, parts, default_collate).train_stream, Model(4, 2), criterion=criterion)


def test_a_new_adapters_initial_values_cost_a_few_bits_and_only_once(tmp_path):
    first, second = text_stream().train_stream
    trained(STILPlus, [first], lora(), forward_transfer=False, pretrained=True).save(tmp_path / "state")
    strategy = build(STILPlus, lora(), forward_transfer=False, pretrained=True)
    strategy.load(tmp_path / "state")
    strategy.train(second)
    kept = store_of(strategy).tasks
    for name in kept[0]:
        if "lora_A" in name:
            assert kept[0][name].parent is kept[1][name].parent and len(kept[0][name].parent.packed) < 4 * 32 + 16
        assert "lora_B" not in name or kept[1][name].parent is None


def with_batch_norm():
    """PEFT matches the ends of names, and here one layer's name ends another's."""
    torch.manual_seed(0)
    inner = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
    return nn.Sequential(nn.Linear(12, 8), nn.BatchNorm1d(8), inner, nn.Linear(8, 3))


@pytest.mark.parametrize("saved", [["3"], ["1", "3"]])
@pytest.mark.parametrize("is_served", [False, True])
def test_an_exported_adapter_gives_the_task_s_logits_on_a_fresh_base(is_served, saved, tmp_path):
    def adapted():
        return get_peft_model(with_batch_norm(), LoraConfig(r=2, target_modules="0", modules_to_save=list(saved)))

    parts, x = [TensorDataset(*blobs(seed)) for seed in range(2)], blobs(2)[0]
    strategy = trained(STILPlus, from_datasets(parts, parts).train_stream, adapted())
    strategy.save(tmp_path / "state")
    source = load(tmp_path / "state", adapted()) if is_served else strategy
    for task in (0, 1, 0):
        source.export(task).save_pretrained(tmp_path / "adapter")
        reloaded = PeftModel.from_pretrained(with_batch_norm(), tmp_path / "adapter")
        torch.testing.assert_close(reloaded(x), strategy.predict(x, task))
    assert strategy.model.peft_config["default"].modules_to_save == saved


def test_statistics_that_peft_cannot_name_get_a_warning():
    base = nn.Sequential(nn.Linear(12, 8), nn.BatchNorm1d(8), nn.Sequential(nn.ReLU(), nn.Linear(8, 3)))
    model, parts = get_peft_model(base, LoraConfig(r=2, target_modules="0")), [TensorDataset(*blobs(0))]
    with pytest.warns(UserWarning, match="cannot keep the statistics of the layer '1'"):
        trained(STILPlus, from_datasets(parts, parts).train_stream, model).export(0)


def test_a_missing_list_or_adapter_is_named(tmp_path):
    for samples in (sentences(0), TensorDataset(*blobs(0))):
        with pytest.raises(InputError, match="a dataset per task"):
            from_datasets(samples, samples)
    trained(STILPlus, text_stream(1).train_stream, lora()).save(tmp_path / "state", frozen_weights=False)
    with pytest.raises(StateFileError, match="same adapters"):
        load(tmp_path / "state", bert())
