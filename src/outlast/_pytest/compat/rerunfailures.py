"""pytest-rerunfailures' filters on which failures are retried. Runs in workers, which have the exception."""

import os
import platform
import re
import sys
from collections.abc import Iterator

import pytest


def deserves_retry(item: pytest.Item, error: BaseException) -> bool:
    """Whether rerunfailures' `only_rerun`, `rerun_except` and `condition` allow a retry after `error`."""
    marker = item.get_closest_marker("flaky")
    arguments = marker.kwargs if marker else {}

    def matches(name: str, unset: bool) -> bool:
        patterns = arguments[name] if name in arguments else given_patterns(item.config, name)
        return (
            unset
            if not patterns
            else any(
                isinstance(each, pattern)
                if isinstance(pattern, type)
                else re.search(pattern, f"{type(each).__name__}: {each}")
                for pattern in ([patterns] if isinstance(patterns, str | type) else patterns)
                for each in _chain(error, with_context=name == "only_rerun")
            )
        )

    try:
        condition = arguments.get("condition", True)
        if isinstance(condition, str):
            names = {"os": os, "sys": sys, "platform": platform, "config": item.config, "error": error}
            condition = eval(condition, names | getattr(getattr(item, "obj", None), "__globals__", {}))
        elif callable(condition):
            import inspect

            condition = condition(error) if inspect.signature(condition).parameters else condition()
        return bool(condition) and matches("only_rerun", True) and not matches("rerun_except", False)
    except Exception:
        return False  # a broken condition must not hide the failure behind a retry


def _chain(error: BaseException | None, with_context: bool) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (error.__context__ if with_context else None)


def given_patterns(config: pytest.Config, name: str) -> list[str]:
    if not hasattr(config.option, name):
        return []
    try:
        return list(getattr(config.option, name) or config.getini(name))
    except ValueError:  # older releases have the flag but no ini key
        return []
