"""Whether a run must stop, and how pytest then ends it."""

import time

import pytest

from outlast._pytest.engine.events import AttemptEnded, ErrorOutsideTests, Events
from outlast._pytest.engine.interrupts import Interrupts
from outlast._pytest.engine.schedule.executor import Stop
from outlast._pytest.ipc.messages import StopKind, StopRequest


class WorkerError(Exception):
    """An internal error of pytest or a plugin, in a worker."""


class StopReasons:
    """Signals, workers' requests, pytest's own flags on the session, and its deadline."""

    def __init__(
        self, session: pytest.Session, events: Events, interrupts: Interrupts, deadline: float
    ) -> None:
        self.interrupts = interrupts
        self._session, self._emit, self._deadline = session, events.emit, deadline
        self._signals = interrupts.received
        self._request: StopRequest | None = None
        self._requested = self.ordered = Stop.NONE
        events.on(StopRequest, self._on_request)
        events.on(AttemptEnded, self._check_deadline)

    def _on_request(self, request: StopRequest) -> None:
        self._request = self._request or request
        urgent = request.kind in (StopKind.INTERRUPT, StopKind.INTERNAL_ERROR)
        self._requested = max(self._requested, Stop.INTERRUPT if urgent else Stop.FINISH)

    def _check_deadline(self, _: AttemptEnded) -> None:
        if time.monotonic() > self._deadline:
            self._session.shouldfail = self._session.shouldfail or "session-timeout exceeded"

    def order(self, how: Stop) -> None:
        """Stop an agent's work, on behalf of the main process."""
        self.ordered = max(self.ordered, how)

    def must_stop(self) -> Stop:
        own = self._requested
        if self._signals:
            own = Stop.INTERRUPT if len(self._signals) == 1 else Stop.KILL
        elif self._session.shouldfail or self._session.shouldstop:
            own = max(own, Stop.FINISH)
        return max(own, self.ordered)

    @property
    def requested(self) -> bool:
        """Whether a worker has asked for a stop."""
        return bool(self._request)

    @property
    def cut_short(self) -> bool:
        """Whether the run was stopped, and did not end where the suite or its options said that it should."""
        planned = not self._request or self._request.kind in (StopKind.SHOULD_STOP, StopKind.SHOULD_FAIL)
        return bool(self._signals) or not planned

    def conclude(self) -> None:
        """End as pytest's own loop would."""
        session = self._session
        if self._signals:
            raise session.Interrupted(f"stopped by {self._signals[0].name}")
        match self._request:
            case (StopKind.EXIT, message, code):
                pytest.exit(message, code)
            case (StopKind.INTERRUPT, message, _):
                raise session.Interrupted(message or "KeyboardInterrupt in a worker")
            case (StopKind.USAGE_ERROR, message, _):
                raise pytest.UsageError(message)
            case (StopKind.INTERNAL_ERROR, message, _):
                raise WorkerError(f"in a worker:\n{message}")
            case (StopKind.NO_WORKER, message, _):
                self._emit(ErrorOutsideTests("workers", message))
                session.shouldfail = "stopping, since no worker gets as far as a test"
            case (StopKind.NO_MACHINE, message, _):
                self._emit(ErrorOutsideTests("machines", message))
                session.shouldfail = "stopping, since there is no machine to run the tests"
            case (StopKind.SHOULD_FAIL, message, _):
                session.shouldfail = session.shouldfail or message or True
            case (StopKind.SHOULD_STOP, message, _):
                session.shouldstop = session.shouldstop or message
        if session.shouldfail:
            raise session.Failed(session.shouldfail)
        if session.shouldstop:
            raise session.Interrupted(session.shouldstop)
