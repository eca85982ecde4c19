"""Read offline wandb runs back."""

import json
import struct

from wandb.proto.wandb_internal_pb2 import Record

HEADER, BLOCK = 7, 32768
WHOLE, LAST = 1, 4


def records(path):
    """A run file is a LevelDB log of protocol buffers."""
    content, at, pending = path.read_bytes(), HEADER, b""
    while at + HEADER <= len(content):
        if BLOCK - at % BLOCK < HEADER:
            at += BLOCK - at % BLOCK
            continue
        _, size, kind = struct.unpack_from("<IHB", content, at)
        pending += content[at + HEADER : at + HEADER + size]
        at += HEADER + size
        if kind in (WHOLE, LAST):
            yield Record.FromString(pending)
            pending = b""


def read_runs(folder):
    runs = {}
    for path in folder.glob("wandb/offline-run-*/run-*.wandb"):
        run = {
            "history": [],
            "exit": None,
            "tables": [json.loads(p.read_text())["data"] for p in path.parent.rglob("*.table.json")],
        }
        for record in records(path):
            if record.HasField("run"):
                runs[record.run.display_name] = run
                run["config"] = {item.key: json.loads(item.value_json) for item in record.run.config.update}
            elif record.HasField("history"):
                run["history"].append(
                    {i.key or ".".join(i.nested_key): json.loads(i.value_json) for i in record.history.item}
                )
            elif record.HasField("exit"):
                run["exit"] = record.exit.exit_code
    return runs
