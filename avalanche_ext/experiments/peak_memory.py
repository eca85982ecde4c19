"""The most memory that a run holds at once: its tensors on a GPU, and otherwise the whole process."""

import ctypes
import gc
import platform
import threading
from typing import Self

import psutil
import torch

SECONDS_BETWEEN_SAMPLES = 0.02


class PeakMemory:
    """The system's own record of the peak cannot be reset between the runs of one process, so a thread samples it."""

    def __init__(self, device: str) -> None:
        self._device, self._peak, self._has_ended = torch.device(device), 0, threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        gc.collect()
        if self._device.type == "cuda":
            torch.cuda.init()  # Until then, a device has no statistics to reset.
            torch.cuda.reset_peak_memory_stats(self._device)
            return self
        if platform.libc_ver()[0] == "glibc":  # It would keep what earlier runs have freed.
            ctypes.CDLL(None).malloc_trim(0)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._has_ended.set()

    @property
    def nbytes(self) -> int:
        if self._device.type == "cuda":
            return max(self._peak, torch.cuda.max_memory_allocated(self._device))
        return max(self._peak, psutil.Process().memory_info().rss)

    def include(self, earlier: int) -> None:
        """The peak of a stopped attempt."""
        self._peak = max(self._peak, earlier)

    def _watch(self) -> None:
        while not self._has_ended.wait(SECONDS_BETWEEN_SAMPLES):
            self.include(self.nbytes)
