"""The command `avalanche-ext`. Heavy imports wait until the arguments are known to be good."""

import argparse
import io
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from avalanche_ext.errors import InputError, unknown
from avalanche_ext.experiments.config_files import migrated, parse_value, read_config
from avalanche_ext.experiments.planning import parse_pairs, plan_runs, split_values
from avalanche_ext.experiments.ranges import check_search
from avalanche_ext.experiments.settings import Job
from avalanche_ext.text import aligned, printable

LISTS = ("strategies", "seeds", "shots")
PAIRS = ("benchmark_args", "set", "sweep", "search", "slurm")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="avalanche-ext", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "Run strategies on one stream and compare them. The same command resumes a stopped job."
    compare = commands.add_parser("compare", help=summary, description=summary, allow_abbrev=False)
    compare.add_argument("--config", metavar="FILE", help="any of the settings below, as YAML or JSON; flags win")
    for name, field in Job.model_fields.items():
        shape: dict[str, Any] = {"nargs": "+", "action": "extend"} if name in LISTS else {}
        if name in PAIRS:
            shape = {"nargs": "*", "action": "extend", "metavar": "KEY=VALUE"}
        default = " ".join(map(str, field.default)) if isinstance(field.default, list) else field.default
        text = f"{field.description} (default: {default})" if default else field.description
        compare.add_argument(f"--{name.replace('_', '-')}", help=text, **shape)
    compare.add_argument("--again", action="store_true", help="run finished runs again, and keep the old results aside")
    summary = "Merge result files into Markdown, LaTeX and CSV tables, and PDF and PNG figures."
    report = commands.add_parser("report", help=summary, description=summary, allow_abbrev=False)
    report.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="a result folder, or a result file")
    report.add_argument("--out", type=Path, default=Path("report"), help="where to write (default: report)")
    report.add_argument("--reference", help="the strategy that differences are taken from (default: one, or the first)")
    figures = "acc, bwt, fwt, average_incremental_acc, forgetting, train_seconds, inference_bytes, cap, peak_memory"
    report.add_argument("--columns", nargs="+", metavar="FIGURE", help=f"the tables' columns, such as {figures}")
    report.add_argument(
        "--rows", nargs="+", metavar="STRATEGY[:NAME]", help="the rows in order, such as ewc stil+:Ours"
    )
    report.add_argument("--wandb", metavar="PROJECT", help="also log the tables and figures to this wandb project")
    summary = "List the tasks in a saved file, with their classes and their bytes."
    inspect = commands.add_parser("inspect", help=summary, description=summary, allow_abbrev=False)
    inspect.add_argument("file", type=Path, metavar="FILE", help="a file that save() wrote")
    return parser


def _inspect(path: Path) -> None:
    from avalanche_ext.serving.contents import contents

    sentence, rows = contents(path)
    print(printable(sentence), "", *aligned(rows), sep="\n")


def read_job(arguments: argparse.Namespace) -> Job:
    values = migrated(read_config(Path(arguments.config))) if arguments.config else {}
    for name in Job.model_fields:
        given = getattr(arguments, name)
        if given is not None and name in PAIRS:
            pairs = parse_pairs(given).items()
            are_lists = name in ("sweep", "search")
            parsed = {k: list(map(parse_value, split_values(v))) if are_lists else parse_value(v) for k, v in pairs}
            values[name] = {**(values[name] if isinstance(values.get(name), dict) else {}), **parsed}
        elif given is not None:
            values[name] = given
    job = Job.checked(values)
    if job.data is not None and not Path(job.data).expanduser().exists():
        raise InputError(f"There is no file or folder {job.data}. Check the path given as --data.")
    check_search(job, plan_runs(job))
    return job


def _run(argv: list[str]) -> int:
    arguments, extra = _parser().parse_known_args(argv)
    if extra:
        flags = [
            f"--{name.replace('_', '-')}" for name in vars(arguments) if name not in ("command", "folders", "file")
        ]
        raise unknown("argument", extra[0], flags)
    if arguments.command == "inspect":
        _inspect(arguments.file)
        return 0
    if arguments.command == "report":
        from avalanche_ext.experiments.report import report

        report(
            arguments.folders, arguments.out, arguments.reference, arguments.columns, arguments.rows, arguments.wandb
        )
        return 0
    job = read_job(arguments)
    from avalanche_ext.experiments.compare import compare

    return 0 if compare(job, shlex.join(["avalanche-ext", *argv]), arguments.again) else 1


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status is 1 if a run failed, and 2 for bad input."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal that lacks ± must not cost the table.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _run(list(sys.argv[1:] if argv is None else argv))
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except OSError as error:
        where = f" {error.filename}" if error.filename else " the result folder"
        print(f"error: Cannot use{where}: {error.strerror}. Once that is mended, the command resumes.", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Stopped. The same command resumes.", file=sys.stderr)
        return 130
