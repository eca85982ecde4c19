"""Where a result came from: the machine, and the commit of this package."""

import os
import platform
import subprocess
from functools import cache
from pathlib import Path

import torch

CHECKOUT = Path(__file__).parents[2]


def hardware(device: str = "cpu") -> str:
    if device.startswith("cuda"):
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo").read_text().splitlines() if Path("/proc/cpuinfo").exists() else []
    name = next((line.partition(":")[2].strip() for line in info if line.startswith("model name")), platform.machine())
    return f"{name}, {os.cpu_count()} cores, torch {torch.__version__}"


@cache
def commit(checkout: Path = CHECKOUT) -> str | None:
    """Ends in "-dirty" if tracked files were edited. None for an installed copy, even inside another repository."""
    if not (checkout / ".git").exists():
        return None
    command = ["git", "-C", str(checkout), "describe", "--always", "--dirty", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
