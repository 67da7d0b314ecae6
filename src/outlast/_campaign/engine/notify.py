"""`[notify]`: running the user's command when something has changed. It only listens, and can fail nothing."""

import asyncio
import os
from collections import defaultdict, deque
from collections.abc import Hashable, Mapping
from typing import Any

import msgspec

from outlast._campaign import events
from outlast._campaign.backends.supervisors import Supervisors
from outlast._campaign.config.campaign import Campaign
from outlast._campaign.config.cells import Cell
from outlast._campaign.config.spec import Notable
from outlast._campaign.engine.ledger import Ledger
from outlast._campaign.engine.tasks import Tasks
from outlast._campaign.state.cell_state import failed_as_expected
from outlast._campaign.state.status import change_json
from outlast._campaign.words import short_hashes
from outlast._ledger.campaign.rows import CellState, Notice, commit_of
from outlast._system.quantities import counted
from outlast._system.text import printable

_TIMEOUT = 60.0
_WITH_DETAILS = 'printf "%s\\n" "$OUTLAST_DETAILS" | /bin/sh -ec "$1"'


def _so_far(details: Mapping[str, Any], alike: set[tuple[str, str | None]]) -> str:
    cells = counted(len({cell for cell, _ in alike}), "cell")
    if details["event"] == "slower":
        return f"{counted(len({metric for _, metric in alike}), 'metric')} in {cells} got worse together"
    return f"{cells} {details['event']} at {details['commit'][:10]}"


class Notifier:
    """Turns events into notices. Each shares a commit with what it tells of, and is marked once it is sent."""

    def __init__(self, campaign: Campaign, ledger: Ledger, tasks: Tasks, supervisors: Supervisors) -> None:
        self._campaign = campaign
        self._ledger = ledger
        self._tasks = tasks
        self._supervisors = supervisors
        self._notify = campaign.spec.notify
        self._sender: asyncio.Task[None] | None = None
        self.has_run = False  # whether any cell has, listers aside
        notices = ledger.notices(campaign.file.name) if self._notify else []
        self._failing = {
            each.cell: each.event == "failed" for each in notices if each.event in ("failed", "recovered")
        }
        # The cells and metrics that have been told of, by what they have in common.
        self._told: dict[Hashable, set[tuple[str, str | None]]] = defaultdict(set)
        for each in notices:
            self._count(msgspec.json.decode(each.details))
        self._unsent = deque(each for each in notices if not each.sent)

    def handle(self, event: events.Event) -> None:
        if isinstance(event, events.AttemptStarted) and not event.cell.is_lister:
            self.has_run = True
        if self._notify is None:
            return
        match event:
            # Under `run --at` a failure may be years old.
            case events.CellConcluded(cell, state) if self._ledger.sweep.kind != "at":
                self._concluded(cell, state)
            case events.ChangeFound(cell, change, words, for_the_worse=True):
                details = change_json(change, words) | {"commit": commit_of(change.since)}
                self._add("slower", cell, f"{cell.id}: {words}", details)
            case events.BisectionEnded(cell, row, incident):
                found = row.candidates if row.outcome == "found" else None
                details = {"commit": found, "candidates": row.candidates.split(), "metric": row.metric}
                details |= {"good": row.good, "bad": commit_of(row.bad)}
                message = incident or f"{cell.id}: {short_hashes(row.message or '')}"
                self._add("bisected", cell, message, details)

    async def finish(self, command: str, summary: str, code: int) -> None:
        """Send `finished`, unless the command had nothing to do, and wait until every notice is out."""
        if self._notify and self.has_run:
            details = {"command": command, "exit": code}
            self._add("finished", None, f"{command} has finished: {summary}", details)
        if self._sender:
            await self._sender

    def _concluded(self, cell: Cell, state: CellState) -> None:
        if failed_as_expected(cell, state):
            return
        # The first pass of a cell that is expected to fail is a recovery.
        failing = bool(state.reason)
        if failing == self._failing.get(cell.id, cell.expected is not None and not failing):
            return
        self._failing[cell.id] = failing
        commit, log = commit_of(state.revision), state.attempt and self._campaign.folder.log(state.attempt)
        event: Notable = "failed" if failing else "recovered"
        message = f"{cell.id} {event} at {commit[:10]}" if commit else f"{cell.id} {event}"
        if failing:
            message += f": {state.reason}"
        self._add(event, cell, message, {"commit": commit, "reason": state.reason, "log": log})

    def _add(self, event: Notable, cell: Cell | None, message: str, details: Mapping[str, Any]) -> None:
        assert self._notify
        file = self._campaign.file.name
        about = {"cell": cell.id, "job": cell.job, "params": cell.plain_params} if cell else {"cell": None}
        fields = {"event": event, "campaign": file, **about, **details}
        alike = self._count(fields)
        if len(alike) > 1 and event != "bisected":
            message = f"{_so_far(fields, alike)}; now {message}"
        text = msgspec.json.encode(fields | {"first": len(alike) <= 1, "message": printable(message)})
        # One that is not wanted is kept too, or `recovered` could not be told without `failed`.
        wanted = event in self._notify.on
        number = self._ledger.next_id("notices")
        notice = Notice(number, file, event, cell.id if cell else "", text.decode(), sent=not wanted)
        self._ledger.save(notice)
        if wanted:
            self._unsent.append(notice)
            self.wake()

    def _count(self, details: Mapping[str, Any]) -> set[tuple[str, str | None]]:
        """Note a notice, and return the cells and metrics of all that tell the same of the same commits."""
        if not details.get("commit"):
            return set()
        alike = self._told[details["event"], details.get("before"), details["commit"]]
        alike.add((details["cell"], details.get("metric")))
        return alike

    def wake(self) -> None:
        """Begin to send the notices that wait, an earlier runner's among them."""
        if self._unsent and not self._tasks.stopping and (self._sender is None or self._sender.done()):
            self._sender = self._tasks.spawn(self._send_all())

    async def _send_all(self) -> None:
        while self._unsent:
            await self._ledger.committed()
            await self._send(notice := self._unsent.popleft())
            notice.sent = True
            self._ledger.save(notice)

    async def _send(self, notice: Notice) -> None:
        assert self._notify
        details = msgspec.json.decode(notice.details)
        variables = {
            "EVENT": notice.event,
            "CELL": notice.cell,
            "MESSAGE": details["message"],
            "FIRST": "true" if details.get("first", True) else "false",
            "DETAILS": notice.details,
        }
        env = os.environ | {f"OUTLAST_{name}": value for name, value in variables.items()}
        argv = ["/bin/sh", "-c", _WITH_DETAILS, "notify", self._notify.command]
        timeout = _TIMEOUT if self._notify.timeout is None else float(self._notify.timeout)
        try:
            done = await self._supervisors.capture(argv, env=env, timeout=timeout)
            status, said = done.status, done.stderr.strip()[-300:]
        except OSError as error:
            status, said = 127, str(error)
        if status != 0:
            how = "took too long, or was killed" if status is None else f"failed with exit status {status}"
            warning = f"notify: the command for `{notice.event}` {how}: {said}"
            self._supervisors.warn(warning.removesuffix(": "))
