"""How other threads reach the engine: they leave tasks, which the step loop runs between steps."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Post: TypeAlias = Callable[[Callable[[], object]], None]  # runs a task on the step loop, from any thread

IDLE_WAIT_S = 1.0  # a signal that lands on another thread is handled only when this one wakes


class StepLoopInbox:
    def __init__(self) -> None:
        self._tasks: SimpleQueue[Callable[[], object]] = SimpleQueue()

    def post(self, task: Callable[[], object]) -> None:
        self._tasks.put(task)

    def call(self, task: Callable[[], T]) -> T:
        """Posts a task and waits for its result. A task that raises ends the process."""
        result: Future[T] = Future()
        self.post(lambda: result.set_result(task()))
        return result.result()

    def run_pending(self, wait_s: float = IDLE_WAIT_S) -> None:
        """Runs the tasks that are there now, so that a flood of them cannot hold up the next step."""
        if wait_s:
            with suppress(Empty):
                self._tasks.get(timeout=wait_s)()
        for _ in range(self._tasks.qsize()):
            self._tasks.get()()
