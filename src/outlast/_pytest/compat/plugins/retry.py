"""pytest-retry, whose own way to report from workers needs a thread, and so forbids a fork."""

import sys
from typing import Any

from outlast._pytest.compat.plugins import Adapter


class Retry(Adapter):
    name = "retry"

    def applies(self) -> bool:
        return "pytest_retry.retry_plugin" in sys.modules

    @property
    def _stream(self) -> Any:
        return sys.modules["pytest_retry.retry_plugin"].retry_manager.reporter.stream

    def test_finished(self) -> str | None:
        text: str = self._stream.getvalue()
        self._stream.seek(0)
        self._stream.truncate()
        return text or None

    def receive_test(self, data: Any) -> None:
        self._stream.write(data)


ADAPTER = Retry
