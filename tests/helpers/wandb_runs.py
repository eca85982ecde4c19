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
    """By name. The files of a resumed run are joined, as syncing them would."""
    runs = {}
    for path in sorted(folder.glob("wandb/offline-run-*/run-*.wandb")):
        found = list(records(path))
        head = next(record.run for record in found if record.HasField("run"))
        blank = {"history": [], "exit": None, "tables": [], "pictures": [], "ids": set(), "axes": {}, "summary": {}}
        run = runs.setdefault(head.display_name, blank)
        run |= {"config": values(head.config.update), "group": head.run_group, "place": f"{head.entity}/{head.project}"}
        run["ids"].add(head.run_id)
        run["tables"] += [json.loads(table.read_text())["data"] for table in path.parent.rglob("*.table.json")]
        images = path.parent / "files" / "media" / "images"
        run["pictures"] += sorted(str(picture.relative_to(images)) for picture in images.rglob("*.png"))
        for record in found:
            if record.HasField("history"):
                run["history"].append(values(record.history.item))
            elif record.HasField("summary"):
                run["summary"] |= values(record.summary.update)
            elif record.HasField("metric"):
                run["axes"][record.metric.name] = record.metric.step_metric
            elif record.HasField("exit"):
                run["exit"] = record.exit.exit_code
    return runs


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
