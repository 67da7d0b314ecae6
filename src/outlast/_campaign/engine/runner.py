"""The process that writes a ledger: its locks, its loop, its commits, and how it stops."""

# ruff: noqa: PTH101, PTH104, PTH106, PTH112 (see StateFolder)

import asyncio
import contextlib
import os
import signal
import sqlite3
import time
import uuid
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from outlast._campaign.backends.interface import Backend, Output
from outlast._campaign.backends.local import LocalBackend
from outlast._campaign.backends.supervisors import Supervisors
from outlast._campaign.config.campaign import Campaign
from outlast._campaign.config.cells import Cell
from outlast._campaign.state.cell_state import count_lost
from outlast._campaign.supervisor.removal import remove
from outlast._campaign.ui.console import Console
from outlast._ledger.campaign import locks
from outlast._ledger.campaign.rows import Attempt
from outlast._ledger.campaign.writer import Row, Writer
from outlast._system import processes
from outlast._system.errors import BadInput, Busy, CampaignError, Stop

R = TypeVar("R")

_LAZY_COMMIT = 0.02  # seconds that a result waits for the next start, to share its commit
_BALLAST = 256 * 1024


class Runner:
    """Use it through `execute`."""

    def __init__(self, campaign: Campaign, console: Console, ledger: Writer, lock: int) -> None:
        self.campaign = campaign
        self.console = console
        self.ledger = ledger
        self.supervisors = Supervisors(str(campaign.home), lock)
        self.sweep = 0
        self.on_stop: Callable[[], Iterable[asyncio.Task[None]]] = tuple  # returns the tasks to wait for
        self.warn = console.warn
        self._loop = asyncio.get_running_loop()
        self._backends: dict[str, Backend] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._chores: set[asyncio.Task[Any]] = set()
        self._after_commit: list[Callable[[], object]] = []
        self._commit_due: asyncio.TimerHandle | None = None
        self._stop: asyncio.Future[Stop] = self._loop.create_future()
        self._abort: asyncio.Future[BaseException] = self._loop.create_future()

    # Back ends

    def backend(self, partition: str) -> Backend:
        return self.scheduler(self.campaign.partitions[partition].scheduler)

    def scheduler(self, name: str) -> Backend:
        if name not in self._backends:
            if name == "slurm":
                from outlast._campaign.backends.slurm import SlurmBackend

                self._backends[name] = SlurmBackend(self)
            else:
                self._backends[name] = LocalBackend(self.supervisors, self.warn)
        return self._backends[name]

    def check_ready(self, cells: Sequence[Cell]) -> None:
        """Refuse, before anything runs, what would stop these cells later."""
        self.campaign.check_variables(cells)
        used = {cell.partition for cell in cells if cell.spec.run}
        for partition in used.union(cell.build_partition for cell in cells if cell.spec.build):
            if cause := self.backend(partition).missing():
                raise BadInput(f"{self.campaign.file}: partitions.{partition}: {cause}")
        for job in dict.fromkeys(cell.job for cell in cells):
            for name, metric in self.campaign.spec.jobs[job].metrics.items():
                if metric.reference is not None and metric.lower is None and metric.upper is None:
                    self.warn(
                        f"jobs.{job}.metrics.{name}: with no `lower` or `upper`, its reference fails nothing"
                    )

    async def capture(self, argv: Sequence[str], *, env: Mapping[str, str], timeout: float) -> Output:
        return await self.supervisors.capture(argv, env=env, timeout=timeout)

    # The ledger

    def save(self, *rows: Row) -> None:
        for row in rows:
            self.ledger.save(row)
        if self._commit_due is None:
            self._commit_due = self._loop.call_later(_LAZY_COMMIT, self.commit)

    def open_attempts(self) -> list[Attempt]:
        """A dead runner's jobs are among them, adopted or not, and still use their folders."""
        self.commit()
        return self.ledger.open_attempts()

    def after_commit(self, action: Callable[[], object]) -> None:
        self._after_commit.append(action)
        self.save()

    async def committed(self) -> None:
        """Commit, together with whatever else this turn of the loop has to commit."""
        await asyncio.sleep(0)
        self.commit()

    def commit(self) -> None:
        if self._commit_due:
            self._commit_due.cancel()
            self._commit_due = None
        self.ledger.commit()
        actions, self._after_commit = self._after_commit, []
        for action in actions:
            action()

    # Tasks

    def spawn(self, coroutine: Coroutine[Any, Any, R]) -> asyncio.Task[R]:
        """If the task fails, so does the runner. It is cancelled when the runner ends."""
        task = self._loop.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._task_done)
        return task

    def discard(self, path: str) -> None:
        """The path is free at once; what it held is removed in the background."""
        try:
            os.rmdir(path)
        except FileNotFoundError:
            pass
        except OSError:
            trash = self.campaign.folder.trash
            trash.mkdir(exist_ok=True)
            if os.path.isdir(path) and not os.access(path, os.W_OK):
                os.chmod(path, 0o700)  # moving a folder writes to it
            os.rename(path, moved := f"{trash}/{uuid.uuid4().hex}")
            self._remove(moved)

    def _remove(self, path: str) -> None:
        if self.stopping:
            return  # the next runner empties the trash

        async def chore() -> None:
            try:
                await self.supervisors.call(remove, path)
            except OSError as error:
                self.warn(f"could not remove {path}: {error.strerror}")

        task = self.spawn(chore())
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)

    def _task_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._give_up(error)

    # Stopping

    @property
    def stopping(self) -> bool:
        return self._stop.done()

    def stop(self, code: int, why: str) -> None:
        """Cancel what runs, and wait for it to end."""
        if not self.stopping:
            self._stop.set_result(Stop(code, why))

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

    async def _supervise(self, main: Callable[["Runner"], Coroutine[Any, Any, R]]) -> R:
        self._loop.set_exception_handler(
            lambda _, context: self._give_up(context.get("exception") or RuntimeError(context["message"]))
        )
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                self._loop.add_signal_handler(number, self._on_signal, number)
        with contextlib.suppress(FileNotFoundError):
            for leftover in self.campaign.folder.trash.iterdir():
                self._remove(str(leftover))
        self.spawn(self.console.animate())
        task = self.spawn(self._to_the_end(main))
        try:
            await _first(task, self._stop, self._abort)
            if self.stopping and not task.done():
                task.cancel()
                if running := list(self.on_stop()):
                    self.console.say(f"Cancelling {len(running)} running; another signal will not wait.")
                    await _first(self.spawn(asyncio.wait(running)), self._abort)
            if self._abort.done():
                raise self._abort.result()
            if self.stopping:
                raise self._stop.result()
            return task.result()
        finally:
            await self._wind_up()

    async def _to_the_end(self, main: Callable[["Runner"], Coroutine[Any, Any, R]]) -> R:
        result = await main(self)
        self.commit()
        while self._chores:
            await asyncio.wait(self._chores)
        return result

    async def _wind_up(self) -> None:
        self.stop(0, "")
        for task in self._tasks:
            task.cancel()
        try:
            await asyncio.gather(*self._tasks, return_exceptions=True)
            # On a full disk this makes room to record that attempts were cancelled, so that they use no try.
            self.campaign.folder.ballast.unlink(missing_ok=True)
            self.commit()
            for backend in self._backends.values():
                await backend.close()
        finally:
            await self.supervisors.close()


def execute(campaign: Campaign, console: Console, main: Callable[[Runner], Coroutine[Any, Any, R]]) -> R:
    """Take the ledger, and run `main` to its end. Raises `Stop` if it is stopped."""
    folder = campaign.folder
    folder.claim()
    with contextlib.ExitStack() as held:
        if (writer_lock := locks.become_writer(folder.root)) is None:
            raise Busy(f"another outlast is writing {folder.ledger}; `outlast status` shows what it is doing")
        held.callback(os.close, writer_lock)
        ledger = held.enter_context(contextlib.closing(Writer.open(folder.ledger)))
        _mark_lost(ledger, console)
        commands_lock = locks.hold_commands(folder.root, patience=processes.GRACE + 2)
        held.callback(os.close, commands_lock)
        with contextlib.suppress(OSError):  # `prune` must work on a full disk
            folder.ballast.write_bytes(bytes(_BALLAST))
        held.callback(console.close)

        async def supervise() -> R | Stop:
            try:
                return await Runner(campaign, console, ledger, commands_lock)._supervise(main)
            except Stop as stop:
                return stop

        # Unlike `asyncio.run`, this waits for no thread, which might be hashing a huge file.
        loop = held.enter_context(contextlib.closing(asyncio.new_event_loop()))
        try:
            result = loop.run_until_complete(supervise())
        except (OSError, sqlite3.Error):
            if folder.ledger.exists():
                raise
            raise CampaignError(f"{folder.ledger} was removed or moved while outlast was using it") from None
        if isinstance(result, Stop):
            raise result
        return result


async def _first(*futures: asyncio.Future[Any]) -> None:
    await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)


def _mark_lost(ledger: Writer, console: Console) -> None:
    lost = [attempt for attempt in ledger.open_attempts() if attempt.token is None]
    states = ledger.cell_states([attempt.fingerprint for attempt in lost])
    for attempt in lost:
        count_lost(state := states[attempt.fingerprint], attempt)
        ledger.save(attempt)
        ledger.save(state)
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(attempt.started))
        console.warn(f"lost {attempt.cell}: the runner died during the {attempt.stage} that began {when}")
    ledger.commit()
