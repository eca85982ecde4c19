"""Write a benchmark script's figures with the command and the hardware that gave them."""

import json
import shlex
import sys
from pathlib import Path
from typing import Any

from avalanche_ext.experiments.provenance import commit, hardware
from avalanche_ext.files import write_text

RESULTS = Path(__file__).parent / "results"


def record(name: str, rows: list[dict[str, Any]], **settings: Any) -> None:
    machine = hardware(settings.get("device", "cpu"))
    head = {"command": shlex.join(["python", *sys.argv]), "hardware": machine, "commit": commit(), **settings}
    write_text(RESULTS / f"{name}.json", json.dumps({**head, "rows": rows}, indent=1, ensure_ascii=False) + "\n")


def show(row: dict[str, Any]) -> dict[str, Any]:
    print("  ".join(f"{key}: {value}" for key, value in row.items()), flush=True)
    return row
