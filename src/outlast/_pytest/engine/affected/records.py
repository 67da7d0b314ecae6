"""What is kept of a result: its reports, and all that it depended on, by names that hold in any checkout."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from outlast._pytest.inputs import digests
from outlast._pytest.inputs.digests import Digests
from outlast._pytest.inputs.facts import Variables
from outlast._pytest.inputs.project import Project
from outlast._pytest.ipc import pickling
from outlast._pytest.ipc.messages import Observed


@dataclass
class Inputs:
    # Of the project's Python files: the digest, and the first lines of the functions that ran.
    # What is outside the functions always counts.
    code: dict[str, tuple[str, frozenset[int]]] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # those that count whole, with their digests
    answers: dict[tuple[str, str], str] = field(default_factory=dict)  # by question and name
    facts: dict[str, str] = field(default_factory=dict)
    # Nobody hears of the files that these look for and do not find.
    native: bool = False
    children: bool = False

    def __or__(self, other: "Inputs") -> "Inputs":
        """All of both. Where they disagree, the earlier holds, so that the change is noticed next time."""
        code = other.code | self.code
        for name in self.code.keys() & other.code.keys():
            code[name] = self.code[name][0], self.code[name][1] | other.code[name][1]
        data = other.files | self.files, other.answers | self.answers, other.facts | self.facts
        return Inputs(code, *data, self.native or other.native, self.children or other.children)

    def beyond(self, other: "Inputs") -> "Inputs":
        code = {}
        for name, (digest, lines) in self.code.items():
            theirs, their_lines = other.code.get(name, ("", frozenset()))
            if digest != theirs:
                code[name] = digest, lines
            elif lines - their_lines:
                code[name] = digest, lines - their_lines
        return Inputs(
            code,
            dict(self.files.items() - other.files.items()),
            dict(self.answers.items() - other.answers.items()),
            dict(self.facts.items() - other.facts.items()),
            self.native,
            self.children,
        )


class Resolver:
    """Turns what a process has observed into inputs."""

    def __init__(self, project: Project, file_digests: Digests, variables: Variables) -> None:
        self._project, self._digests, self._variables = project, file_digests, variables

    def inputs(self, observed: Observed, modules: Mapping[str, int]) -> Inputs:
        """`modules` has when each module of that process had last changed. Raises `ChangedMeanwhile`."""
        name, as_read = self._project.name, self._digests.as_read
        ran = {path: observed.functions.get(path, ()) for path in (*observed.modules, *observed.functions)}
        return Inputs(
            {name(path): (as_read(path, modules[path]), frozenset(lines)) for path, lines in ran.items()},
            {name(path): as_read(path, changed_by) for path, changed_by in observed.read.items()},
            {(question, name(path)): answer for (question, path), answer in observed.answers.items()},
            self._variables.named(observed.variables),
            observed.native,
        )


class StartUp(NamedTuple):
    """All that happened before the first test, on which every test depends."""

    inputs: Inputs  # with the project's modules in the order of their import
    facts: dict[str, str]  # a new one is a change too
    test_modules: frozenset[str]
    libraries: frozenset[str]  # the names of the files that the suite, and not pytest, has loaded
    tree: dict[str, str]  # all that is below rootdir, with the kind of each

    def pack(self) -> tuple[str, bytes]:
        """Its id and its bytes."""
        data = _pack(self)
        return digests.of_contents(data), data

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        return cls(*_unpack(data))


class Record(NamedTuple):
    """Tests of one file that ran in one process. They are reused together, or not at all."""

    inputs: Inputs
    results: dict[str, Any]  # by test, as `results.save` makes them
    obstacles: dict[str, str]  # for the tests that cannot be reused, why

    def pack(self) -> bytes:
        return _pack(self)

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        return cls(*_unpack(data))


def _pack(fields: StartUp | Record) -> bytes:
    return zlib.compress(pickling.pack((vars(fields.inputs), *fields[1:])), 1)


def _unpack(data: bytes) -> list[Any]:
    inputs, *rest = pickling.unpack(zlib.decompress(data))
    return [Inputs(**inputs), *rest]
