"""Asking a running soak for a bisection. A ledger has one writer, and the two must share slots anyway.

A request is a file, since the state folder may be on a network file system and the soak on another machine.
"""

import contextlib
import itertools
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from msgspec import DecodeError, Struct, json

from outlast._campaign.config.campaign import Campaign
from outlast._campaign.ui.console import Console
from outlast._ledger.campaign import locks
from outlast._ledger.campaign.reader import Reader
from outlast._ledger.campaign.rows import Bisection
from outlast._system import files
from outlast._system.errors import BadInput, Busy

POLL = 0.25  # seconds
_PATIENCE = 60.0  # for a soak to take a request


class Options(Struct, frozen=True):
    """The options of `outlast bisect`."""

    good: str | None = None
    bad: str | None = None
    repeats: int | None = None
    metric: str | None = None
    first_parent: bool = False
    max_runs: int | None = None
    duration: float | None = None


class Request(Struct):
    cell: str
    fingerprint: str
    options: Options


def take(campaign: Campaign) -> Iterator[tuple[Request, Path]]:
    """Remove and yield the waiting requests, each with the path for its answer."""
    for path in sorted(campaign.folder.requests.glob("*.request")):
        with contextlib.suppress(FileNotFoundError, DecodeError):  # it was withdrawn, or is no request
            content = path.read_bytes()
            path.unlink()
            yield json.decode(content, type=Request), path.with_suffix(".answer")


def post(path: Path, content: Request | int | str) -> None:
    """Write a request or an answer, whole or not at all. An answer is the bisection's id, or why there is none."""
    files.replace(path, [json.encode(content)])


def ask(campaign: Campaign, request: Request, console: Console, busy: Busy) -> Bisection | None:
    """Have the soak bisect, and wait. Returns None if the soak has gone, and raises `busy` if the writer is none."""
    with campaign.read_ledger() as ledger:
        seen = {each.id for each in itertools.islice(ledger.latest_attempts(request.cell), 100)}
        if (number := _hand_over(campaign, ledger, request, busy)) is None:
            return None
        console.say("The running soak bisects it, once the cell's turn is over. It goes on if you stop this.")
        while True:
            is_alive = locks.commands_alive(campaign.folder.root)
            row = next(each for each in ledger.bisections() if each.id == number)
            for attempt in list(itertools.islice(ledger.latest_attempts(request.cell), 100))[::-1]:
                if attempt.trial and attempt.outcome != "running" and attempt.id not in seen:
                    seen.add(attempt.id)
                    what = f"{attempt.stage} at {attempt.revision[:10]}"
                    console.say(f"{attempt.outcome:8}  {what}", attempt.outcome)
            if row.outcome != "running":
                return row
            if not is_alive:
                return None
            time.sleep(POLL)


def _hand_over(campaign: Campaign, ledger: Reader, request: Request, busy: Busy) -> int | None:
    if [(each.kind, each.file) for each in ledger.sweeps()[-1:]] != [("soak", campaign.file.name)]:
        raise busy
    campaign.folder.requests.mkdir(exist_ok=True)
    path = campaign.folder.requests / f"{uuid.uuid4().hex}.request"
    reply, give_up = path.with_suffix(".answer"), time.monotonic() + _PATIENCE
    try:
        post(path, request)
        while not reply.exists():
            time.sleep(POLL)
            if not locks.commands_alive(campaign.folder.root):
                return None
            if path.exists() and time.monotonic() > give_up:
                raise busy
        if isinstance(said := json.decode(reply.read_bytes()), str):
            raise BadInput(said)
        return int(said)
    finally:
        path.unlink(missing_ok=True)
        reply.unlink(missing_ok=True)
