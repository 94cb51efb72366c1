"""Lets threads prepare on one GPU side by side, and then time on it one at a time."""

from contextlib import contextmanager
from threading import Condition


class Turns:
    """Nobody starts to prepare while another waits to time, so the threads go in waves."""

    def __init__(self):
        self._changed, self._preparing, self._to_time = Condition(), 0, 0

    def take(self, prepare, time):
        with self._side_by_side():
            prepare()
            with self._changed:
                self._to_time += 1
        with self._changed:
            try:
                self._changed.wait_for(lambda: not self._preparing)
                return time()
            finally:
                self._to_time -= 1
                self._changed.notify_all()

    @contextmanager
    def _side_by_side(self):
        with self._changed:
            self._changed.wait_for(lambda: not self._to_time)
            self._preparing += 1
        try:
            yield
        finally:
            with self._changed:
                self._preparing -= 1
                self._changed.notify_all()
