"""How much time the run may still spend on giving test files workers of their own."""

from outlast._pytest.engine.events import AttemptEnded, Events, WorkerExited
from outlast._pytest.ipc.messages import SHARE_FOR_FRESH_WORKERS, ExitReason

_AT_FIRST = 2.0  # seconds, so that a small suite has a worker for each file


class Credit:
    def __init__(self, events: Events) -> None:
        self._earned, self._spent, self._workers = _AT_FIRST, 0.0, 0
        events.on(AttemptEnded, self._earn)
        events.on(WorkerExited, self._spend)

    @property
    def seconds(self) -> float:
        """What is left once one more worker has been started and ended."""
        return self._earned - self._spent - self._spent / max(self._workers, 1)

    def _earn(self, event: AttemptEnded) -> None:
        self._earned += SHARE_FOR_FRESH_WORKERS * event.attempt.seconds

    def _spend(self, event: WorkerExited) -> None:
        if event.reason is ExitReason.NEW_FILE and event.last_message and event.last_message.trace:
            self._spent += event.overhead + event.last_message.trace.repeated_seconds
            self._workers += 1
