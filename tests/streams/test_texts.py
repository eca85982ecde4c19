"""Labelled texts in a CSV file, and a text model from the Hub."""

import pytest
import torch
import transformers

from avalanche_ext.errors import InputError
from avalanche_ext.models.pretrained import pretrained_classifier
from avalanche_ext.streams import from_csv

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ",", "a", "b", "c", "d", "so"]
SIZES = {"vocab_size": 11, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
CONFIGS = {
    "bert": transformers.BertConfig(intermediate_size=32, **SIZES),
    "distilbert": transformers.DistilBertConfig(hidden_dim=32, **SIZES),
    "gpt2": transformers.GPT2Config(bos_token_id=2, eos_token_id=3, **SIZES),
    "deberta": transformers.DebertaV2Config(intermediate_size=32, **SIZES),
    "neox": transformers.GPTNeoXConfig(intermediate_size=32, **SIZES),
    "t5": transformers.T5Config(d_ff=32, d_kv=8, **SIZES),
}
CLEAN = 'text,label,split\n"a, a",x,train\nb,y,train\na,x,test\nb b,y,test\n'


def saved(folder, kind="bert"):
    transformers.AutoModel.from_config(CONFIGS[kind]).save_pretrained(folder / kind)
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)}).save_pretrained(folder / kind)
    return str(folder / kind)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("model"))


@pytest.fixture
def read(tmp_path, model):
    def benchmark(content, **options):
        (tmp_path / "texts.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return from_csv(tmp_path / "texts.csv", model, **{"tasks": 1} | options)

    return benchmark


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "\n Text ;LABEL;split;\n\na, a; x ;Training\n;;\nb;y;train;\na;x;test\nb b;y;test",
        "split\tlabel\ttext\ntrain\tx\ta, a\ntrain\ty\tb\ntest\tx\ta\ntest\ty\tb b\n",
    ],
)
def test_a_file_gives_padded_tokens_however_it_was_saved(content, read):
    (task,) = read(content).parts
    assert task.train.x.tolist() == [[2, 6, 5, 6, 3], [2, 7, 3, -1, -1]] and task.train.y.tolist() == [0, 1]
    assert task.test.x.tolist() == [[2, 6, 3, -1, -1], [2, 7, 7, 3, -1]] and task.train.classes == ["x", "y"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("label", "intent"), "no column 'label'.*label=NAME"),
        (CLEAN.replace('"', ""), "Line 2 .* more cells"),
        (CLEAN.replace('a",', "a,"), "Check its quotes"),
        (CLEAN.replace("b,y,train", "b,,train"), "Line 3 .* no label"),
        (CLEAN.replace("y,train", "y,tarin"), "Line 3 .*Did you mean 'train'"),
        (CLEAN + "a,X,train\n", "differ only in case"),
        (CLEAN + "a,1,train\nb,1.0,train\n", "differ only in spelling"),
        (CLEAN + '"so,x,train\nb,y,train\na 5",x,train\n', "3 lines up to line 8 .* between two quotes"),
        ('label\ttext\nx\t"a\ny\tb, b\ny\tc"\ny\ta\n', "between two quotes"),
        (CLEAN + CLEAN, "Line 6 .* names the columns again"),
        (CLEAN.replace("test", "train"), "has the split test"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("text,label\n", "no texts"),
    ],
)
def test_a_doubtful_file_is_refused_with_the_cause(content, message, read):
    with pytest.raises(InputError, match=message):
        read(content)


def test_a_text_may_be_long_and_have_several_lines(read):
    assert len(read(CLEAN + f'"a, b,\nso, x,\n{"c " * 70_000}",x,train\n').parts[0].train) == 3


def test_a_label_is_the_same_with_any_kind_of_space(read):
    assert read(CLEAN.replace("x,train", "x 1,train").replace("x,test", "x\xa01,test")).parts[0].test.y.tolist() == [
        0,
        1,
    ]


def test_a_column_makes_the_tasks_and_a_fifth_is_for_testing(read):
    tasks = ((10, "xyz"), (2, "xw"))
    lines = [f"so {word},{label},t{task}" for task, labels in tasks for label in labels for word in "abcde"]
    parts = read("\n".join(["text,label,domain", *lines]), tasks=None, task="domain").parts
    assert [(task.train.classes, len(task.train), len(task.test)) for task in parts] == [
        (["w", "x"], 8, 2),
        (["x", "y", "z"], 12, 3),
    ]


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("kind", CONFIGS)
def test_padding_changes_no_output_of_a_text_model(kind, tmp_path):
    network, x = pretrained_classifier(saved(tmp_path, kind), None, 5).eval(), torch.tensor([[2, 6, -1], [2, 7, 3]])
    torch.testing.assert_close(network(x)[:1], network(x[:1, :2]))
    assert any("lora_" in name for name, parameter in network.named_parameters() if parameter.requires_grad)


@pytest.mark.parametrize("scenario", ["task", "class"])
def test_every_strategy_runs_on_texts(scenario, compare, model, tmp_path):
    lines = [f"{'so ' * count}{label},{label}" for label in "abcd" for count in range(10)]
    (tmp_path / "texts.csv").write_text("\n".join(["text,label", *lines]))
    names = "stil osn stil+ osn+ one prototypes naive joint ewc lwf gem agem replay@mem_size=8 der@mem_size=8 si mas"
    names += " router --set router_size=20" * (scenario == "class")
    data = f"--benchmark texts --data {tmp_path / 'texts.csv'} --model {model} --scenario {scenario}"
    status, runs = compare(f"{data} --strategies {names}")
    assert status == 0, [run.get("error") for run in runs]


def test_copies_of_a_text_are_never_on_both_sides(read):
    lines = [
        f"{text},{label}" for label in "xy" for word in "abcd" for text in (f"{word} so", f"{word.upper()}  so") * 3
    ]
    (task,) = read("\n".join(["text,label", *lines])).parts
    train, test = ({(*x.tolist(), int(y)) for x, y in zip(p.x, p.y, strict=True)} for p in (task.train, task.test))
    assert not train & test and (len(task.train), len(task.test)) == (36, 12)


def test_a_task_of_one_class_is_refused(read):
    with pytest.raises(InputError, match="task 'u' has only the class 'x'"):
        read("text,label,task\na,x,t\nb,x,t\nc,y,t\nd,y,t\na,x,u\nb,x,u\n", tasks=None)
