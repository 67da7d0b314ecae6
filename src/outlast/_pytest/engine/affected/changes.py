"""Whether recorded inputs are still as they were. Each method returns the first change in words, or None."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path, PurePath
from typing import NamedTuple

from outlast._pytest.engine.affected.records import Inputs, StartUp
from outlast._pytest.inputs import states
from outlast._pytest.inputs.digests import EMPTY, Digests
from outlast._pytest.inputs.project import Project, is_an_editors
from outlast._pytest.inputs.sources import Source
from outlast._pytest.inputs.states import MISSING


class Since(NamedTuple):
    """What has changed since a recorded start-up, by the tests that it concerns."""

    for_all: str | None
    for_children: str | None = None
    for_native_code: str | None = None
    for_importers: Mapping[str, str] = {}  # of a test module whose outline has changed, by their files

    def of(self, inputs: Inputs) -> str | None:
        of_imports = (self.for_importers[name] for name in inputs.code if name in self.for_importers)
        return self.for_all or next(of_imports, None) or self.of_tree(inputs)

    def of_tree(self, inputs: Inputs) -> str | None:
        if inputs.children:
            return self.for_children
        return self.for_native_code if inputs.native else None


class Changes:
    def __init__(
        self,
        project: Project,
        digests: Digests,
        now: StartUp,
        *,
        fact: Callable[[str], str],
        text_of: Callable[[str, str], bytes | None],
        outputs: frozenset[str],
    ) -> None:
        """`fact` gives the present digest of a fact, and `text_of` a Python file's text by its name and digest.

        `outputs` are the files that runs write, which come and go in folders.
        """
        self._project, self._digests, self._now = project, digests, now
        self._fact, self._text_of, self._outputs = fact, text_of, outputs
        # Each is asked again for many records.
        self._digest, self._answer = functools.cache(self._find_digest), functools.cache(self._find_answer)
        self._source, self._compare = functools.cache(self._parse), functools.cache(self._changed_lines)
        self._importers = functools.cache(self._find_importers)

    def of(self, inputs: Inputs) -> str | None:
        for name, (digest, lines) in inputs.code.items():
            if change := self._of_code(name, digest, lines):
                return change
        return self._of_data(inputs, {})

    def since(self, then: StartUp) -> Since:
        if change := self._of_start_up(then):
            return Since(change)
        since = Since(None, *self._of_tree(then.tree), self._of_imported_tests(then))
        return since._replace(for_all=since.of_tree(then.inputs))

    def _of_start_up(self, then: StartUp) -> str | None:
        now = self._now
        for subject in sorted(then.facts.keys() | now.facts.keys()):
            if then.facts.get(subject) != now.facts.get(subject):
                return f"{subject} changed"
        for name, (digest, lines) in then.inputs.code.items():
            if name not in then.test_modules:
                change = self._of_code(name, digest, lines)
            else:
                change = self._of_test_module(name, digest, lines)
            if change:
                return change
        for name in now.test_modules - then.inputs.code.keys():
            if name in now.inputs.code and self._effects(name, self._digest(name), ()) != []:
                return f"{name} is new, and acts on more than its tests as it is imported"
        return self._of_data(then.inputs, now.inputs.answers) or self._of_imports(then)

    def _of_imported_tests(self, then: StartUp) -> dict[str, str]:
        """For each file that imports a test module whose outline has changed, that change."""
        found: dict[str, str] = {}
        for name in then.test_modules & then.inputs.code.keys():
            if change := self._of_code(name, then.inputs.code[name][0], ()):
                found |= dict.fromkeys(self._importers(name), change)
        return found

    # Code

    def _of_code(self, name: str, digest: str, lines: Iterable[int]) -> str | None:
        if (present := self._digest(name)) == digest:
            return None
        if (compared := self._compare(name, digest)) is None:
            return _of_file(name, digest, present)
        is_outline_the_same, changed = compared
        if not is_outline_the_same:
            return f"{name}: what is outside the bodies of its functions changed"
        return self._of_functions(name, digest, lines, changed)

    def _of_functions(
        self, name: str, digest: str, lines: Iterable[int], changed: frozenset[int]
    ) -> str | None:
        old = self._source(name, digest)
        assert old is not None
        for line in sorted(lines):
            if line not in old.at_line:  # the code was not compiled from this text as it stands
                return f"{name} changed"
            if line in changed:
                return f"{name}: `{old.at_line[line].name}` changed"
        return None

    def _of_test_module(self, name: str, digest: str, lines: frozenset[int]) -> str | None:
        """The change, if it concerns more than the module's own tests and the test modules that import it."""
        change = self._of_code(name, digest, lines)
        is_collected = name in self._now.inputs.code
        if change is None and is_collected:
            return None
        effects = self._effects(name, digest, lines)
        if not is_collected:
            return None if effects == [] else f"{name} is no longer imported"
        compared = self._compare(name, digest)
        if compared is None or self._importers(name) - self._now.test_modules:
            return change
        if effects is None or effects != self._effects(
            name, self._digest(name), self._now.inputs.code[name][1]
        ):
            return f"{name}: what it does as it is imported changed"
        return self._of_functions(name, digest, lines, compared[1])

    def _effects(self, name: str, digest: str, lines: Iterable[int]) -> list[str] | None:
        if (source := self._source(name, digest)) is None:
            return None
        return source.effects(source.at_line[line] for line in lines if line in source.at_line)

    def _changed_lines(self, name: str, digest: str) -> tuple[bool, frozenset[int]] | None:
        """Whether the outline is the same, and the old first lines of the functions that differ."""
        old, new = self._source(name, digest), self._source(name, self._digest(name))
        if old is None or new is None:
            return None
        changed = (line for line, function in old.at_line.items() if old.body(function) != new.body(function))
        return old.outline == new.outline, frozenset(changed)

    def _parse(self, name: str, digest: str) -> Source | None:
        text = self._text_of(name, digest)
        with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError):
            return None if text is None else Source(text)
        return None

    def _find_importers(self, name: str) -> frozenset[str]:
        """The modules that import this one, or one that does. Importing a module again leaves no trace to observe."""
        found, pending = set(), [name]
        while pending:
            module = PurePath(pending.pop()).stem
            for other, text in self._texts.items():
                if other != name and other not in found and module.encode(errors="replace") in text:
                    source = self._source(other, self._digest(other))
                    if source is None or module in source.imported:
                        found.add(other)
                        pending.append(other)
        return frozenset(found)

    @functools.cached_property
    def _texts(self) -> dict[str, bytes]:
        texts = {}
        for name in self._now.inputs.code:
            with contextlib.suppress(OSError):
                texts[name] = Path(self._project.path(name)).read_bytes()
        return texts

    def _of_imports(self, then: StartUp) -> str | None:
        before, after = _ordinary_modules(then), _ordinary_modules(self._now)
        if before != after:
            if name := min(set(before) ^ set(after), default=None):
                return f"{name} is {'now' if name in after else 'no longer'} imported"
            return "the order of imports changed"
        had, has = then.libraries, self._now.libraries
        stems = {_stem(name) for name in has - had}
        for name in sorted(had - has):
            is_a_module = name.endswith((".py", ".so")) and "/lib-dynload/" not in name
            if is_a_module or _stem(name) in stems:
                return f"{name} is no longer loaded"
        packages = {_package(name) for name in (*had, *then.inputs.files)}
        for name in sorted(has - had):
            if name.endswith(".py") and _package(name) not in packages:
                return f"{name} is now imported"
        return None

    # Data

    def _of_data(self, inputs: Inputs, seen_now: Mapping[tuple[str, str], str]) -> str | None:
        """`seen_now` has the answers that this run has had at the same point, before it changed anything itself."""
        for name, digest in inputs.files.items():
            if (present := self._digest(name)) != digest:
                return _of_file(name, digest, present)
        for (question, name), answer in inputs.answers.items():
            present = (
                seen_now[question, name] if (question, name) in seen_now else self._answer(question, name)
            )
            if present != answer and (change := self._of_answer(question, name, answer, present)):
                return change
        for subject, digest in inputs.facts.items():
            if self._fact(subject) != digest:
                return f"{subject} changed"
        return None

    def _of_tree(self, then: Mapping[str, str]) -> tuple[str | None, str | None]:
        """A file that has come or gone, which a child may have looked for; and one that native code may have."""
        now = self._now.tree
        differing = {name for name, _ in then.items() ^ now.items()}
        # What has come or gone in a folder speaks for the folder.
        differing -= {str(folder) for name in differing for folder in PurePath(name).parents}
        names = sorted(name for name in differing - self._outputs if not is_an_editors(name))

        def first(names: Iterable[str], seeker: str) -> str | None:
            for name in names:
                change = _of_file(name, then.get(name, MISSING), now.get(name, MISSING))
                return f"{change}, and {seeker} may have looked for it"
            return None

        data = (name for name in names if not name.endswith(".py"))
        return first(names, "a child process"), first(data, "native code")

    def _of_answer(self, question: str, name: str, then: str, now: str) -> str | None:
        if question == states.MODULE:
            return f"what can be imported as {name} changed"
        if question != states.LISTING:
            return _of_file(name, then, now)
        before, after = set(then.split("/")), set(now.split("/"))
        for entry in sorted((before ^ after) - {""}):
            if (inside := str(PurePath(name, entry))) not in self._outputs:
                return _of_file(inside, *(entry if entry in each else MISSING for each in (before, after)))
        return None

    def _find_digest(self, name: str) -> str:
        """That of a module is of the text that this run has imported, whatever has been saved since."""
        if name in self._now.inputs.code:
            return self._now.inputs.code[name][0]
        return self._now.inputs.files.get(name) or self._digests.now(self._project.path(name))

    def _find_answer(self, question: str, name: str) -> str:
        return states.answer(self._project, question, self._project.path(name))


def _of_file(name: str, then: str, now: str) -> str:
    if MISSING not in (then, now):
        return f"{name} changed"
    return f"{name} has appeared" if then == MISSING else f"{name} is gone"


def _ordinary_modules(start_up: StartUp) -> list[str]:
    """The project's modules in the order of import, but for test modules and the empty files that make packages."""
    return [
        name
        for name, (digest, _) in start_up.inputs.code.items()
        if name not in start_up.test_modules and not (digest == EMPTY and name.endswith("__init__.py"))
    ]


def _stem(library: str) -> str:
    return PurePath(library).name.partition(".so")[0]


def _package(name: str) -> str:
    return name.rpartition("-packages/")[2].partition("/")[0]
