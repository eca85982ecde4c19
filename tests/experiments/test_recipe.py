"""The usual recipe as settings: a model from the Hub, AdamW, schedules, and crops and flips."""

import pytest
import timm
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch.utils.data import TensorDataset

from avalanche_ext.errors import InputError
from avalanche_ext.experiments.augmentation import randomly_cropped, randomly_flipped
from avalanche_ext.experiments.building import build_model
from avalanche_ext.experiments.planning import plan_runs
from avalanche_ext.experiments.run_data import build_stream
from avalanche_ext.experiments.schedules import rate_share
from avalanche_ext.experiments.settings import Job
from avalanche_ext.models.pretrained import pretrained_classifier
from avalanche_ext.streams import from_datasets
from tests.helpers import blobs, data_of, matrices
from tests.helpers.data_files import write_images

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
CONFIGS = {
    "vit": transformers.ViTConfig(image_size=16, patch_size=4, **SIZES),
    "dinov2": transformers.Dinov2Config(image_size=16, patch_size=4, **SIZES),
    "resnet": transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1]),
}
BASELINES = "prototypes naive joint ewc lwf gem agem replay@mem_size=8 der@mem_size=8 si mas"


def saved(kind, folder):
    transformers.AutoModel.from_config(CONFIGS[kind]).save_pretrained(folder / kind)
    return str(folder / kind)


def adapted_vit(classes):
    config = transformers.ViTConfig(image_size=8, patch_size=4, num_labels=classes, **SIZES)
    adapter = LoraConfig(r=2, target_modules="all-linear", modules_to_save=["classifier"])
    return get_peft_model(transformers.ViTForImageClassification(config), adapter)


@pytest.fixture
def photos(tmp_path):
    write_images(tmp_path / "photos", list("abcd"))
    return f"--benchmark folder --data {tmp_path / 'photos'} --benchmark-args image_size=8"


@pytest.mark.parametrize(
    ("given", "side"),
    [
        ({"model": "some/model"}, 224),
        ({"model": "some/model", "set": {"image_size": 48}}, 48),
        ({"model": "some/model", "set": {"image_size": 48}, "benchmark_args": {"image_size": 16}}, 16),
        ({}, 32),
    ],
)
def test_a_folder_is_read_at_the_size_that_a_pretrained_model_takes(given, side, photos, tmp_path):
    (run,) = plan_runs(Job(benchmark="folder", data=str(tmp_path / "photos"), tasks=2, strategies=["naive"], **given))
    assert build_stream(run).input_shape == (3, side, side)


def test_weights_that_a_checkpoint_lacks_get_a_warning(tmp_path):
    folder = saved("vit", tmp_path)
    transformers.ViTConfig(image_size=16, patch_size=4, **SIZES | {"num_hidden_layers": 2}).save_pretrained(folder)
    with pytest.warns(UserWarning, match="start at random"):
        pretrained_classifier(folder, (3, 16, 16), 5)


@pytest.mark.parametrize("kind", CONFIGS)
def test_only_the_adapter_and_the_head_of_a_pretrained_model_change(kind, tmp_path):
    model = pretrained_classifier(saved(kind, tmp_path), (1, 8, 8), 5, image_size=12, lora_rank=2)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    optimizer = torch.optim.SGD(model.parameters(), 1)
    model(torch.randn(4, 1, 8, 8)).square().sum().backward()
    optimizer.step()
    changed = [name for name, value in model.state_dict().items() if not torch.equal(value, before[name])]
    assert {"lora_B" if "lora_B" in name else name for name in changed} == {"lora_B", "1.weight", "1.bias"}


@pytest.mark.parametrize("name", ["test_vit", "test_resnet"])
def test_a_timm_model_is_built_for_the_images_size(name, monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **options: create(name, **options))
    assert pretrained_classifier(f"timm/{name}", (3, 8, 8), 5, image_size=32)(torch.randn(2, 3, 8, 8)).shape == (2, 5)


def test_a_model_that_cannot_serve_is_refused(tmp_path):
    transformers.BertModel(transformers.BertConfig(vocab_size=9, **SIZES)).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="no image model"):
        pretrained_classifier(str(tmp_path), (3, 8, 8), 5)
    with pytest.raises(InputError, match="Cannot load the model .*Check its name"):
        pretrained_classifier(str(tmp_path / "missing"), (3, 8, 8), 5)


@pytest.mark.parametrize("scenario", ["task", "class"])
def test_every_strategy_runs_on_a_hub_model_with_the_usual_recipe(scenario, compare, photos, tmp_path):
    recipe = "--set optimizer=adamw weight_decay=0.1 warm_up=0.3 crop_padding=1 flip=true image_size=12 batch_size=4"
    strategies = f"stil osn stil+ {BASELINES}" + " --set router_size=20" * (scenario == "class")
    status, runs = compare(
        f"{photos} --model {saved('dinov2', tmp_path)} --scenario {scenario} {recipe} --strategies {strategies}"
    )
    assert status == 0, [run.get("error") for run in runs]


def test_every_baseline_runs_on_a_users_peft_model(compare, photos):
    status, runs = compare(f"{photos} --model {__name__}.adapted_vit --scenario class --strategies {BASELINES}")
    assert status == 0, [run.get("error") for run in runs]


def test_augmentation_changes_a_run_and_repeats_exactly(compare):
    plain, first, second = (
        matrices(compare(f"--strategies naive {flags}", out=str(index))[1])
        for index, flags in enumerate(["", "--set crop_padding=1", "--set crop_padding=1"])
    )
    assert first == second != plain


def test_each_image_gets_a_crop_and_a_flip_of_its_own():
    images = torch.arange(1.0, 19).reshape(2, 3, 3).expand(200, 2, 3, 3)
    padded = torch.nn.functional.pad(images[0], [1] * 4)
    possible = {str(padded[:, top : top + 3, left : left + 3]) for top in range(3) for left in range(3)}
    assert set(map(str, randomly_cropped(images, 1))) == possible
    assert set(map(str, randomly_flipped(images))) == {str(images[0]), str(images[0].flip(2))}


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({"schedule": "step"}, [1, 1, 0.1, 0.01]),
        ({"schedule": "step", "milestones": 0.25, "step_factor": 0.5}, [1, 0.5, 0.5, 0.5]),
        ({"schedule": "constant", "warm_up": 0.5}, [0.5, 1, 1, 1]),
        ({"schedule": "cosine", "warm_up": 0.5}, [0.5, 1, 1, 0.5]),
    ],
)
def test_schedules_by_hand(settings, shares):
    (run,) = plan_runs(Job(strategies=["naive"], set=settings))
    assert [rate_share(run, step, 4) for step in range(4)] == pytest.approx(shares)


@pytest.mark.parametrize("settings", [{"lora_rank": 4}, {"milestones": [0.2]}, {"schedule": "plateau", "warm_up": 0.1}])
def test_a_setting_that_would_have_no_effect_is_refused(settings):
    with pytest.raises(InputError, match=f"{list(settings)[-1]} needs"):
        plan_runs(Job(strategies=["naive"], set=settings))


def plain_datasets():
    parts = [TensorDataset(*blobs(task)) for task in range(2)]
    return from_datasets(parts, parts)


def test_every_baseline_runs_on_plain_datasets(compare):
    status, runs = compare(f"--benchmark {__name__}.plain_datasets --strategies {BASELINES}")
    assert status == 0, [run.get("error") for run in runs]


def test_shots_choose_so_many_samples_of_each_class_and_validation_takes_others():
    def samples(experience):
        return data_of(experience)[0].flatten(1), data_of(experience)[1].bincount().tolist()

    (run,) = plan_runs(Job(strategies=["naive"], tasks=3, shots=[5, 1], test_shots=2, split="validation"))
    stream = build_stream(run)
    train, scored = (list(map(samples, part)) for part in (stream.train, stream.scored))
    assert [counts for _, counts in train + scored] == [[count] * 10 for count in (5, 1, 1, 2, 2, 2)]
    assert torch.cdist(train[0][0], scored[0][0]).min() > 0


def test_scoring_only_the_learnt_tasks_gives_the_same_figures_but_for_fwt(compare):
    (every,), (learnt,) = (compare(f"--strategies stil --evaluate {which}", which)[1] for which in ("all", "learnt"))
    assert learnt["accuracy_matrix"] == [[every["accuracy_matrix"][0][0], None], every["accuracy_matrix"][1]]
    assert learnt["fwt"] is None and learnt["forgetting"] == every["forgetting"]


@pytest.mark.parametrize("scenario", ["task", "class", "domain"])
def test_prototypes_are_the_nearest_class_means_by_the_cosine(scenario, compare):
    _, (record,) = compare(f"--strategies prototypes --scenario {scenario}")
    (run,) = plan_runs(Job(strategies=["prototypes"], tasks=2, scenario=scenario))
    stream = build_stream(run)
    model = build_model(run, stream).eval()
    body = model.body if scenario == "task" else model[:-1]
    x, y = map(torch.cat, zip(*map(data_of, stream.train[scenario == "task" :]), strict=True))
    means = torch.stack([body(x[y == label]).mean(0) for label in y.unique()])
    x, y = data_of(stream.scored[1])
    nearest = torch.cosine_similarity(body(x)[:, None], means, dim=2).argmax(1)
    assert record["accuracy_matrix"][1][1] == pytest.approx(float((nearest == y).float().mean()))


def test_the_router_row_is_stil_plus_without_its_networks(compare):
    _, (whole, alone) = compare("--strategies stil+ router --scenario class --set router_size=100 optimizer=adam")
    assert alone["acc"] == pytest.approx(whole["router_acc"]) and alone["inference_bytes"] < 20 * 100 * 5
    assert compare("--strategies router", "with labels")[0] == 2


def small_hub_model(kind, folder, monkeypatch):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    images = sizes | {"image_size": 28, "patch_size": 7}
    if kind == "eva":
        create = timm.create_model
        monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **options: create(name, depth=1, **options))
        return "timm/eva02_tiny_patch14_224"
    clip = transformers.CLIPConfig(text_config=sizes, vision_config=images)
    transformers.AutoModel.from_config(clip if kind == "clip" else transformers.ViTMAEConfig(**images)).save_pretrained(
        folder
    )
    return str(folder)


@pytest.mark.parametrize("kind", ["eva", "clip", "mae"])
def test_every_adapter_is_called_and_two_evaluations_agree(kind, tmp_path, monkeypatch):
    network, x = (
        pretrained_classifier(small_hub_model(kind, tmp_path, monkeypatch), (3, 28, 28), 3),
        torch.randn(2, 3, 28, 28),
    )
    network(x).square().sum().backward()
    gradients = [parameter.grad for name, parameter in network.named_parameters() if "lora_B" in name]
    assert gradients and all(gradient is not None for gradient in gradients)
    torch.testing.assert_close(network.eval()(x), network(x))
