"""Brings batches from the host to a running loop, a window ahead of it."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import jax

from jaxgd import capacity
from jaxgd.problems.batches import Args, Source


class Feed:
    """The windows of a source. Asked for in order, they take one pass through it.

    Args:
        place: turns a window into what a call needs. It runs while the device works.
        steps: the most that any run takes, beyond which nothing is read.
    """

    def __init__(self, source: Source, place: Callable[[Args], Any], steps: int) -> None:
        self.length, self._source, self._place, self._steps = source.length, source, place, steps
        self._turn, self._x64 = threading.Lock(), jax.enable_x64.value
        self._ahead: dict[int, Future[Any]] = {}

    def for_step(self, step: int) -> Any:
        """The placed window that holds this step."""
        first = step - step % self.length
        with self._turn:
            if first not in self._ahead:
                self._windows, self._ahead = self._source.windows(first), {}
            wanted = [first, first + self.length][: 1 + (first + self.length < self._steps)]
            self._ahead = {own: self._ahead.get(own) or self._read_next() for own in wanted}
            return self._ahead[first].result()

    def _read_next(self) -> Future[Any]:
        def read(windows: Iterator[Args]) -> Any:
            with jax.enable_x64(self._x64):  # a thread does not inherit the caller's settings
                return self._place(next(windows))

        return capacity.thread_pool(1, "batches").submit(read, self._windows)
