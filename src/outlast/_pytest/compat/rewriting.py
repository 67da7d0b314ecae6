"""pytest's rewriting of assertions, done in one process for another."""

import hashlib
import marshal
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import pytest
from _pytest.assertion import rewrite
from _pytest.pathlib import fnmatch_ex

_Result = tuple[Any, CodeType]  # what pytest stamps its cached bytecode with, and the code


class Rewritten(NamedTuple):
    digest: bytes  # of the source
    stamp: Any
    code: bytes


def _digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


class Rewriter:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._rewrite: Callable[[Path, pytest.Config], _Result] = rewrite._rewrite_test

    def intercept(
        self, ready: Callable[[], Mapping[Path, Rewritten]], keep: dict[Path, Rewritten] | None
    ) -> Callable[[], None]:
        """Have pytest ask `ready` for each file that has no cached bytecode. Returns the function that ends this.

        `keep` gets the files whose bytecode pytest cannot cache.
        """

        def rewrite_test(path: Path, config: pytest.Config) -> _Result:
            __tracebackhide__ = True
            if config is not self._config:  # the suite runs pytest itself
                return self._rewrite(path, config)
            found, digest = ready().get(path), _digest(path)
            if found and found.digest == digest:
                stamp, code = found.stamp, marshal.loads(found.code)
            else:
                stamp, code = self._rewrite(path, config)
            if keep is not None and not _can_cache(path):
                keep[path] = Rewritten(digest, stamp, marshal.dumps(code))
            return stamp, code

        patch = pytest.MonkeyPatch()
        patch.setattr(rewrite, "_rewrite_test", rewrite_test)
        return patch.undo

    def rewrite_quietly(self, path: Path) -> Rewritten | None:
        """Rewrite a file's assertions. Returns None if it is cached already, or if pytest would warn or fail."""
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            try:
                if rewrite._read_pyc(path, rewrite.get_cache_dir(path) / (path.stem + rewrite.PYC_TAIL)):
                    return None
                digest = _digest(path)
                stamp, code = self._rewrite(path, self._config)
            except Exception:
                return None
        return None if warned else Rewritten(digest, stamp, marshal.dumps(code))


def _can_cache(path: Path) -> bool:
    folder = rewrite.get_cache_dir(path)
    return not sys.dont_write_bytecode and os.access(folder, os.W_OK)


def likely_test_files(session: Any) -> Iterator[Path]:
    """Yield the test files in about the order of collection.

    It calls no hook of the suite's, so it may list too many.
    """
    config = session.config
    ignored = {config.invocation_params.dir / path for path in config.getoption("ignore") or ()}

    def walk(path: Path) -> Iterator[Path]:
        entries = sorted(path.iterdir()) if os.access(path, os.R_OK | os.X_OK) else []
        for entry in entries:
            if entry in ignored or entry.is_symlink():
                continue
            if entry.suffix == ".py" and matches(entry, "python_files"):
                yield entry
            elif (
                entry.is_dir() and not matches(entry, "norecursedirs") and not (entry / "pyvenv.cfg").exists()
            ):
                yield from walk(entry)

    def matches(path: Path, key: str) -> bool:
        return any(fnmatch_ex(pattern, path) for pattern in config.getini(key))

    for path in dict.fromkeys(argument.path for argument in session._initial_parts):
        yield from walk(path) if path.is_dir() else [path]
