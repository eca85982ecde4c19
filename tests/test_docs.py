"""The manual's tables match the result files, and its code and the examples run."""

import json
import os
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import transformers
from avalanche.benchmarks.datasets.dataset_utils import AVALANCHE_CONFIG

from avalanche_ext.experiments import cli
from avalanche_ext.experiments.planning import plan_runs, row_name
from avalanche_ext.experiments.settings import Job, Run, Training
from avalanche_ext.inspection import layers
from benchmarks import write_docs
from tests.helpers import ROOT
from tests.helpers.data_files import archive, save_archive, write_idx, write_images

each_page = pytest.mark.parametrize("page", write_docs.pages(), ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def save_tokenizer(folder):
    letters = "abcdefghijklmnopqrstuvwxyz"
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(folder)
    return len(words)


def save_small_bert(folder):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.BertConfig(vocab_size=save_tokenizer(folder), initializer_range=0.2, **sizes)
    transformers.BertModel(config).save_pretrained(folder)


def write_tickets(path):
    labels = {"acme": ["refund", "bug"], "zed": ["invoice", "login", "other"]}
    rows = [f'{name},{label},"about my {label}, please"' for name, own in labels.items() for label in own * 8]
    path.write_text("\n".join(["customer,label,text", *rows]), encoding="utf-8-sig")


@each_page
def test_tables_match_the_result_files_and_links_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    assert text == write_docs.filled(text), "Run: python benchmarks/write_docs.py"
    assert all(row.count(" | ") < 8 for row in re.findall(r"(?m)^\| ---.*", text)), "A table has over eight columns."
    if re.search(r"<!-- table: (?!arguments|headline)", text):
        assert text.count("<!-- table: hardware") == 1, "A page of measurements names its machines once."
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / link if link else page
        assert target.exists()
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8")) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings]


def test_the_tutorial_s_notebook_runs_and_shows_what_its_text_says(tmp_path, monkeypatch):
    notebook = write_docs.TUTORIAL.with_suffix(".ipynb").read_text(encoding="utf-8")
    assert notebook == write_docs.tutorial_notebook(), "Run: python benchmarks/write_docs.py"
    monkeypatch.chdir(tmp_path)
    cells = ["".join(cell["source"]) for cell in json.loads(notebook)["cells"] if cell["cell_type"] == "code"]
    Path("cells.py").write_text("\n".join(cells))
    logged = Path(os.environ["WANDB_DIR"], "wandb")
    earlier = set(logged.glob("offline-run-*"))
    naive, *protected = runpy.run_path("cells.py")["results"].values()
    assert naive["BWT"] < -0.05
    assert [abs(result["BWT"]) < 0.015 and result["ACC"] > naive["ACC"] for result in protected] == [True, True]
    assert Path("accuracy_matrices.png").exists()
    assert len(set(logged.glob("offline-run-*")) - earlier) == 1


@pytest.mark.parametrize(
    "page", [p for p in write_docs.pages() if blocks(p, "python") and p != write_docs.TUTORIAL], ids=lambda p: p.name
)
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(layers, "_RULES", dict(layers._RULES))
    write_images(tmp_path / "photos", list("abcd"))
    archive(tmp_path / "data.npz")
    write_idx(tmp_path / "mnist" / "MNIST" / "raw")
    monkeypatch.setitem(AVALANCHE_CONFIG, "dataset_location", str(tmp_path))
    save_small_bert(tmp_path / "sentence-transformers" / "all-MiniLM-L6-v2")  # A folder is preferred to the Hub.
    (tmp_path / "page.py").write_text("\n".join(blocks(page, "python")))
    write_tickets(tmp_path / "tickets.csv")
    assert {"benchmark", "served"} & runpy.run_path("page.py").keys()


@each_page
def test_commands_are_accepted(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for block in blocks(page, "yaml"):
        (tmp_path / "job.yaml").write_text(block)
    text = page.read_text(encoding="utf-8").replace("\\\n", " ").replace("my_file.BiasesOnly", "avalanche_ext.ONE")
    for command in re.findall(r"avalanche-ext ((?:compare|report) [^`\n]+)", text):
        arguments = cli._parser().parse_args(shlex.split(command, comments=True))
        if arguments.command == "compare":
            Path(arguments.data or ".").mkdir(parents=True, exist_ok=True)
            assert plan_runs(cli.read_job(arguments))


@pytest.mark.parametrize(
    "path", sorted(write_docs.RESULTS.glob("*/tuning*.json")), ids=lambda path: f"{path.parent.name}/{path.stem}"
)
def test_the_quick_protocol_holds_the_tuned_settings(path):
    content = json.loads(path.read_text())
    trial = content["runs"][0]
    stream = {"benchmark": trial["benchmark"], "scenario": trial["settings"].get("scenario", "task")}
    for strategy, best in content["best"].items():
        if "@" not in strategy:  # A protocol holds no settings for a variant.
            (planned,) = plan_runs(Job(**stream, strategies=[strategy]))
            assert best.items() <= (planned.model_dump() | planned.arguments).items()


def in_effect(run, tasks):
    defaults = run.method.defaults
    stream = {"released": False} | run.benchmark_args
    unused = set() if run.optimizer == "sgd" else {"momentum"}
    settings = run.model_dump(include=set(Training.model_fields) - unused) | defaults | run.options | stream
    if tasks <= (settings.get("compared_tasks") or 0) + 1:
        settings["compared_tasks"] = None
    return settings


@pytest.mark.parametrize("path", sorted(write_docs.RESULTS.glob("*/results.json")), ids=lambda path: path.parent.name)
def test_a_result_s_command_still_gives_its_settings(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    Path("data", "clinc150.csv").touch()
    content = json.loads(path.read_text())
    job = cli.read_job(cli._parser().parse_args(shlex.split(content["command"])[1:]))
    best = json.loads(path.with_name("tuning.json").read_text())["best"] if job.tune else {}
    tasks = len(content["runs"][0]["accuracy_matrix"][0])
    recorded, ran = write_docs.runs_of(path.parent.name), []

    def comparable(run):
        settings = in_effect(run, tasks) | {"strategy": run.strategy, "seed": run.seed}
        return settings | {"row": row_name(run.label, run.options, run.method.departures)}

    planned = list(map(comparable, plan_runs(job, best)))
    for run in recorded:
        settings = comparable(Run(**run["settings"]))
        if run["settings"]["protocol"] != "quick":  # Before these two could be set, every run had them so.
            is_projecting = run["settings"]["strategy"] in ("stil", "gpm", "osn")
            settings |= {"centred": False} if is_projecting and "centred" not in run.get("arguments", {}) else {}
            settings |= {"infer_task": False} if settings.get("infer_task", False) is None else {}
        ran.append(settings)
    assert planned == ran, "The protocol has changed since. Run the command again."


def run_example(name, arguments, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(ROOT / "examples" / name))
    return re.findall(r"drift (\S+)", capsys.readouterr().out)


def test_the_resnet_example(tmp_path, monkeypatch, capsys):
    save_archive(tmp_path / "cifar100.npz", 100, (32, 32, 3))
    arguments = ["--data", tmp_path, "--tasks", 2, "--samples", 4, "--untrained"]
    assert run_example("pretrained_resnet.py", arguments, monkeypatch, capsys) == ["0"] * 4


@pytest.mark.parametrize("data", [[], ["--data", "texts.csv"]])
def test_the_text_example(data, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_small_bert(tmp_path)
    rows = [f'{domain},{intent},"{intent}, please"' for domain in "abc" for intent in ("pay", "fly") * 10]
    (tmp_path / "texts.csv").write_text("\n".join(["domain,intent,text", *rows]), encoding="utf-8-sig")
    arguments = ["--model", tmp_path, "--samples", 20, *data]
    assert run_example("pretrained_text.py", arguments, monkeypatch, capsys) == ["0"] * 3


def test_the_language_model_example(tmp_path, monkeypatch, capsys):
    config = transformers.GPT2Config(vocab_size=save_tokenizer(tmp_path), n_embd=16, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    assert run_example("language_model.py", ["--model", tmp_path, "--samples", 20], monkeypatch, capsys) == ["0"] * 2


def test_the_example_that_keeps_what_it_knew(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "initializer_range": 0.3, "eos_token_id": 3}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=save_tokenizer(tmp_path), **sizes)).save_pretrained(
        tmp_path
    )
    monkeypatch.setattr(sys, "argv", ["example", "--model", ".", "--samples", "40"])
    runpy.run_path(str(ROOT / "examples" / "keep_what_it_knew.py"))
    before, plain, protected = map(float, re.findall(r"(\S+) on the new text", capsys.readouterr().out))
    assert max(plain, protected) < before
    assert Path("old_against_new.png").exists()
