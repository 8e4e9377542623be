"""Holds back the signals that end a job, until it has saved its work."""

import os
import signal
import threading
from typing import Any

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


class HeldSignals:
    """Within `with`, a signal only sets `number`. Python lets just the main thread catch them."""

    def __init__(self, impatient: bool) -> None:
        self.impatient = impatient  # whether a second Ctrl-C acts at once
        self.number, self.process = 0, os.getpid()
        self.earlier: dict[int, Any] = {}

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self.earlier = {number: signal.signal(number, self.note) for number in STOPPING}

    def __exit__(self, kind: Any, *_: object) -> None:
        self.release()
        if self.number and kind is None:  # it came too late for the run to see
            raise exit_for(self.number)

    def release(self) -> None:
        for number, handler in self.earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def note(self, number: int, _: object) -> None:
        if os.getpid() != self.process:  # a forked worker must die when its pool tells it to
            self.release()
            signal.raise_signal(number)
        elif self.impatient and number == self.number == signal.SIGINT:
            raise KeyboardInterrupt
        else:
            self.number = number


def exit_for(number: int) -> BaseException:
    """What ends the process with the status by which shells report that signal."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
