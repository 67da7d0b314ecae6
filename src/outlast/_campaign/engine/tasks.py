"""The campaign runner's tasks, and how it stops."""

import asyncio
import signal
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeVar

from outlast._campaign.events import Emit, Noted
from outlast._campaign.waiting import TaskSet
from outlast._system import processes
from outlast._system.errors import Stop
from outlast._system.processes import STOP_SIGNALS

R = TypeVar("R")


class Tasks:
    def __init__(self, emit: Emit) -> None:
        self.on_stop: Callable[[], Iterable[asyncio.Task[None]]] = lambda: ()  # returns the tasks to wait for
        self._emit = emit
        self._loop = asyncio.get_running_loop()
        self._tasks = TaskSet()
        self._stop: asyncio.Future[Stop] = self._loop.create_future()
        self._abort: asyncio.Future[BaseException] = self._loop.create_future()

    def spawn(self, coroutine: Coroutine[Any, Any, R]) -> asyncio.Task[R]:
        """Start a task. If it fails, so does the runner, and it is cancelled when the runner ends."""
        self._tasks.track(task := self._loop.create_task(coroutine))
        task.add_done_callback(self._task_done)
        return task

    @property
    def stopping(self) -> bool:
        return self._stop.done()

    def stop(self, code: int, why: str) -> None:
        """Cancel what runs, and wait for it to end."""
        if not self.stopping:
            self._stop.set_result(Stop(code, why))

    async def run(self, main: Coroutine[Any, Any, R]) -> R:
        """Run until `main` ends, a task fails or a stop comes. No task is left afterwards."""
        self._loop.set_exception_handler(
            lambda _, context: self._give_up(context.get("exception") or RuntimeError(context["message"]))
        )
        for number in STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                self._loop.add_signal_handler(number, self._on_signal, number)
        task = self.spawn(main)
        try:
            await _first(task, self._stop, self._abort)
            if self.stopping and not task.done():
                task.cancel()
                if running := list(self.on_stop()):
                    self._emit(Noted(f"Cancelling {len(running)} running; another signal will not wait."))
                    await _first(self.spawn(asyncio.wait(running)), self._abort)
            if self._abort.done():
                raise self._abort.result()
            if self.stopping:
                raise self._stop.result()
            return task.result()
        finally:
            self.stop(0, "")
            await self._tasks.cancel()

    def _task_done(self, task: asyncio.Task[Any]) -> None:
        if not task.cancelled() and (error := task.exception()):
            self._give_up(error)

    def _give_up(self, error: BaseException) -> None:
        """End local commands and leave. Queued jobs go on, for the next sweep to adopt."""
        if not self._abort.done():
            self._abort.set_result(error)

    def _on_signal(self, number: signal.Signals) -> None:
        if not self.stopping:
            self.stop(128 + number, f"stopped by {number.name}")
        elif number != signal.SIGHUP:  # a closing terminal sends that one twice
            processes.end_descendants(grace=0)
            self._give_up(self._stop.result())


async def _first(*futures: asyncio.Future[Any]) -> None:
    await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
