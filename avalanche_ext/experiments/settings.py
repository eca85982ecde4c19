"""What a user asks for (Job), and everything that decides one run's result (Run)."""

import hashlib
import json
import re
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator, model_validator

from avalanche_ext.errors import InputError, unknown
from avalanche_ext.experiments import catalog
from avalanche_ext.experiments.descriptions import Description, describe


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float) else value


ONE_OR_MANY = BeforeValidator(_listed)
Count = Annotated[int, BeforeValidator(_not_a_flag), Field(gt=0)]
CountOrZero = Annotated[int, BeforeValidator(_not_a_flag), Field(ge=0)]
Amount = Annotated[float, BeforeValidator(_not_a_flag), Field(ge=0, allow_inf_nan=False)]
MAX_TASKS, MAX_IMAGE_SIZE, MAX_LORA_RANK = 1000, 2048, 1024
VERSION = version("avalanche-ext")
_LATER_SETTINGS = ["statistics", "scenario", "warm_up", "milestones", "step_factor", "crop_padding", "flip"]
_LATER_SETTINGS += ["lora_rank", "image_size", "shots", "test_shots", "evaluate"]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, validate_default=True)

    @classmethod
    def checked(cls, values: dict[str, Any]) -> Self:
        for key in values:
            if key not in cls.model_fields:
                raise unknown("setting", key, cls.model_fields)
        try:
            return cls(**values)
        except ValidationError as error:
            problem = error.errors()[0]
            if isinstance(cause := problem.get("ctx", {}).get("error"), InputError):
                raise cause from None
            raise InputError(f"{problem['loc'][0]} cannot be {problem['input']!r}: {problem['msg']}.") from None


class Training(Settings):
    """What a protocol fixes for every strategy. None leaves the choice to the data."""

    model: str | None = None
    width: Annotated[Amount, Field(gt=0)] = 1
    heads: Literal["per-task", "one"] = "per-task"
    epochs: Count | None = None
    batch_size: Count = 64
    optimizer: Literal["sgd", "adam", "adamw"] = "adam"
    lr: Amount = 1e-3
    momentum: Amount = 0
    weight_decay: Amount = 0
    schedule: Literal["cosine", "constant", "step", "plateau"] = "cosine"
    warm_up: Annotated[Amount, Field(lt=1)] = 0
    milestones: Annotated[list[Annotated[Amount, Field(gt=0, lt=1)]], ONE_OR_MANY] = [0.5, 0.75]
    step_factor: Annotated[Amount, Field(gt=0, le=1)] = 0.1
    plateau_epochs: Count = 6
    plateau_factor: Annotated[Amount, Field(gt=1)] = 2
    min_lr: Amount = 1e-5
    held_out: Annotated[Amount, Field(gt=0, le=0.5)] = 0.05
    statistics: Literal["running", "batch", "shared"] = "running"
    crop_padding: Annotated[CountOrZero, Field(le=MAX_IMAGE_SIZE)] = 0
    flip: bool = False
    lora_rank: Annotated[CountOrZero, Field(le=MAX_LORA_RANK)] = 8
    image_size: Annotated[Count, Field(le=MAX_IMAGE_SIZE)] | None = None

    @field_validator("model")
    @classmethod
    def _known_model(cls, name: str | None) -> str | None:
        return name if not name or catalog.is_hub_model(name) else _known("model", name, catalog.MODELS)

    @model_validator(mode="after")
    def _every_setting_has_an_effect(self) -> Self:
        is_pretrained = catalog.is_hub_model(self.model or "")
        needs = {
            "warm_up": (self.schedule != "plateau", "a schedule other than plateau"),
            "width": (not is_pretrained, "a model that is not pretrained"),
            **dict.fromkeys(("milestones", "step_factor"), (self.schedule == "step", "schedule=step")),
            **dict.fromkeys(("lora_rank", "image_size"), (is_pretrained, "a model from the Hub")),
        }
        for key, (is_met, what) in needs.items():
            if not is_met and getattr(self, key) != Training.model_fields[key].default:
                raise InputError(f"{key} needs {what}. Choose that, or leave {key} out.")
        return self


class Shared(Settings):
    benchmark: str = Field("permuted-digits", description=f"{', '.join(catalog.BENCHMARKS)}, or an import path")
    benchmark_args: dict[str, Any] = Field({}, description="further arguments of the benchmark, such as image_size=64")
    data: str | None = Field(None, description="the data folder or .npz archive; without it, data is downloaded")
    tasks: Annotated[Count, Field(le=MAX_TASKS)] | None = Field(None, description="how many tasks")
    shots: Annotated[list[Count] | None, ONE_OR_MANY] = Field(
        None, min_length=1, description="train on this many samples a class; 50 1 gives the first task 50, the rest 1"
    )
    test_shots: Count | None = Field(None, description="score on this many samples a class")
    evaluate: Literal["all", "learnt"] = Field(
        "all",
        description="after each task, score all tasks, or only those learnt, which saves time but has no FWT",
    )
    scenario: Literal["task", "class", "domain"] = Field(
        "task",
        description="task has task labels; class and domain have none, and class gives each task new ids",
    )
    protocol: str = Field("quick", description=", ".join(catalog.PROTOCOLS))
    split: Literal["test", "validation"] = Field("test", description="test, or validation while you choose settings")
    device: str = Field("cpu", description="cpu, cuda, cuda:N, mps, or auto for a GPU if there is one")
    precision: Literal["float32", "bfloat16", "float16"] = Field(
        "float32", description="or bfloat16 or float16, by autocast"
    )
    threads: Count = Field(1, description="CPU threads per run")

    @field_validator("benchmark")
    @classmethod
    def _known_benchmark(cls, name: str) -> str:
        return _known("benchmark", name, catalog.BENCHMARKS)

    @field_validator("device")
    @classmethod
    def _known_device(cls, name: str) -> str:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", name):
            raise unknown("device", name, ["auto", "cpu", "cuda", "cuda:0", "mps"])
        return name


class Job(Shared):
    strategies: Annotated[list[str], ONE_OR_MANY] = Field(
        catalog.DEFAULT_STRATEGIES,
        min_length=1,
        description=f"{', '.join(catalog.STRATEGIES)}, or an import path; osn@rho=0,lr=0.01 is a variant",
    )
    seeds: Annotated[list[CountOrZero], ONE_OR_MANY] = Field(
        [0], min_length=1, description="one run per strategy and seed"
    )
    model: str | None = Field(
        None, description=f"{', '.join(catalog.MODELS)}, owner/name on the Hub, or an import path"
    )
    epochs: Count | None = Field(None, description="epochs per task, in place of the protocol's")
    set: dict[str, Any] = Field({}, description="other settings or strategy arguments, such as lr=0.01 density=0.3")
    sweep: dict[str, list[Any]] = Field({}, description="run every combination, such as density=0.1,0.3,0.5")
    tune: Count | None = Field(None, description="first try this many settings per strategy on validation data")
    search: dict[str, Any] = Field({}, description="ranges for --tune, such as lr=1e-4..1e-2 energy=0.9,0.95,0.99")
    tune_tasks: Count | None = Field(None, description="tune on only the first few tasks")
    tune_seeds: Count | None = Field(None, description="tune on this many of the seeds; 3 for the MLP, otherwise 1")
    jobs: Count | None = Field(None, description="how many runs at once; by default as many as the CPU has room for")
    slurm: dict[str, Any] | None = Field(None, description="run on Slurm, such as partition=gpu time=120")
    wandb: str | None = Field(None, description="log each run to this wandb project, or team/project")
    out: str | None = Field(None, description="the result folder; results/<benchmark> by default")

    @field_validator("protocol")
    @classmethod
    def _known_protocol(cls, name: str) -> str:
        if name not in catalog.PROTOCOLS:
            raise unknown("protocol", name, catalog.PROTOCOLS)
        return name

    @property
    def given(self) -> dict[str, Any]:
        """The settings that the user has fixed for every strategy that takes them."""
        return {**{key: value for key in ("model", "epochs") if (value := getattr(self, key))}, **self.set}

    @property
    def folder(self) -> Path:
        return Path(self.out or Path("results", re.sub(r"[^\w.+-]", "_", self.benchmark))).expanduser()


class Run(Shared, Training):
    label: str  # the strategy as the user wrote it
    strategy: str  # its short name, if its class has one
    options: dict[str, Any]
    seed: CountOrZero
    first_tasks: Count | None = None
    data_checksum: str = ""  # of the stream at seed 0, so that all of a row's seeds have the same
    contents: str = ""  # the checksums of this seed's stream, and of the weights and the code that are not ours

    def settings(self) -> dict[str, Any]:
        """The checksum stands for the data, wherever it lies."""
        unused = set() if self.schedule == "plateau" else {"plateau_epochs", "plateau_factor", "min_lr", "held_out"}
        # Left out, so that a run still compares with results from before these settings existed.
        unused |= {key for key in _LATER_SETTINGS if getattr(self, key) == Run.model_fields[key].default}
        return self.model_dump(exclude={"data", "contents", *unused})

    @property
    def method(self) -> Description:
        return describe(self.strategy)

    @property
    def arguments(self) -> dict[str, Any]:
        """The strategy's options, with the defaults of those that were not given."""
        return self.method.defaults | self.options

    @property
    def key(self) -> str:
        """A stored run is reused only under the same key, so a changed default or a new version runs it again."""
        deciding = [self.settings(), self.arguments, self.contents, VERSION]
        digest = hashlib.sha256(json.dumps(deciding, sort_keys=True, default=str).encode()).hexdigest()
        name = re.sub(r"[^A-Za-z0-9+-]", "_", self.strategy)[-40:]
        return f"{name}-seed{self.seed}-{digest[:16]}"


def _known(kind: str, name: str, known: dict[str, Any]) -> str:
    if name not in known and not catalog.is_import_path(name):
        raise unknown(kind, name, known)
    return name
