"""Rebuilt tensors, the least recently used of which are dropped."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

MIN_BYTES = 32 * 2**20
MODELS = 3
MAX_BYTES_FOR_MORE = 2**31


class Cache:
    """Safe from many threads. Two of them may rebuild the same tensor, and get equal values."""

    def __init__(self) -> None:
        self._values: OrderedDict[Hashable, Tensor] = OrderedDict()
        self._lock = threading.Lock()
        self.nbytes = self.model_bytes = 0
        self.models = MODELS  # how many tasks are expected in use at once

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, ()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._values

    @property
    def limit(self) -> int:
        return max(MIN_BYTES, MODELS * self.model_bytes, min(MAX_BYTES_FOR_MORE, self.models * self.model_bytes))

    def get(self, key: Hashable, compute: Callable[[], Tensor]) -> Tensor:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
                return self._values[key]
        value = compute()
        with self._lock:
            if self._values.setdefault(key, value) is value:
                self.nbytes += value.nbytes
            while self.nbytes > self.limit and len(self._values) > 1:
                self.nbytes -= self._values.popitem(last=False)[1].nbytes
        return value

    def keep_only(self, is_wanted: Callable[[Hashable], bool]) -> None:
        with self._lock:
            for key in [key for key in self._values if not is_wanted(key)]:
                self.nbytes -= self._values.pop(key).nbytes
