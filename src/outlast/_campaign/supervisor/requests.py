"""What the runner asks of a command supervisor, and what that answers. An `OSError` is an answer too."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from outlast._campaign.logs import Cap


class Run(NamedTuple):
    """Runs one attempt's commands, and is answered with `Ran`. The fields are those of a backend's `Command`."""

    setup: Sequence[str]
    argv: Sequence[str]
    teardown: Sequence[str]
    env: dict[str, str]
    workdir: str
    log: str
    setup_log: str
    timeout: float | None
    cap: Cap | None
    setup_allowance: float = 0


class Capture(NamedTuple):
    """Runs a program in exactly this environment, and is answered with its exit status, stdout and stderr."""

    argv: Sequence[str]
    env: dict[str, str]
    workdir: str
    timeout: float | None


class Call(NamedTuple):
    function: Callable[..., Any]
    arguments: Sequence[Any]


class Cancel(NamedTuple):
    """Ends the request that is in progress, if there is one. It gets no answer of its own."""


class Ended(NamedTuple):
    """How one program ended."""

    outcome: Literal["passed", "failed", "timeout", "cancelled"]
    reason: str | None = None
    status: int | None = None  # negative for a signal
    seconds: float | None = None
    cpu_seconds: float | None = None
    peak_bytes: int | None = None


class Ran(NamedTuple):
    part: str  # `setup` or `teardown` if that is what failed, and otherwise empty
    ended: Ended
    survivors: list[str]  # processes that would not die
