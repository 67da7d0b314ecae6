"""A scratch project that speaks of campaigns, a git repository to follow, and a terminal to watch."""

import contextlib
import fcntl
import itertools
import json
import os
import pty
import re
import select
import signal
import struct
import subprocess
import termios

from harness import REPOSITORY, Project, wait_until

HOLD = "until [ -e go ]; do sleep 0.05; done"
# Its source has a file `quality`: `unbuildable` fails the build, and `bad` the run of plan b.
FOLLOWING = """
    [source]
    repo = "upstream"
    branch = "main"
    [jobs.vm]
    build = '''
    echo "$OUTLAST_COMMIT" >> built
    test "$(cat "$OUTLAST_CHECKOUT/quality")" != unbuildable
    cp "$OUTLAST_CHECKOUT/quality" "$OUTLAST_STAGE"
    '''
    [jobs.stress]
    needs = ["vm"]
    matrix.plan = ["a", "b"]
    run = '''
    echo "$plan $OUTLAST_COMMIT" >> ran
    while [ -e hold ] || [ -e "hold-$OUTLAST_COMMIT" ]; do sleep 0.05; done
    test "$plan $(cat "$OUTLAST_STAGE_VM/quality")" != "b bad"
    '''
"""
# Its source has a file `ms`, to which each run adds up to 2.
TIMED = """
    source.repo = "upstream"
    [jobs.bench]
    build = 'echo "$OUTLAST_COMMIT" >> built; cp "$OUTLAST_CHECKOUT/ms" "$OUTLAST_STAGE"'
    run = '''
    echo "$OUTLAST_COMMIT" >> ran
    while [ -e "hold$(wc -l < ran)" ]; do sleep 0.05; done
    echo "$(($(cat "$OUTLAST_STAGE/ms") + $(wc -l < ran) * 7 % 3))"
    '''
    repeats = 4
    metrics.time = { pattern = '(.+)', unit = "ms" }
"""
GIT = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    **{f"GIT_{who}_NAME": "test" for who in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{who}_EMAIL": "test@example.invalid" for who in ("AUTHOR", "COMMITTER")},
}


class CampaignProject(Project):
    def __init__(self, root):
        super().__init__(root)
        self.env |= GIT

    def campaign(self, text, slots=None):
        path = self.write("outlast.toml", text)
        if slots:
            path.write_text(f"partitions.local.max_jobs = {slots}\n{self.read(path)}", encoding="utf-8")

    def edit(self, old, new):
        text = self.read("outlast.toml")
        assert old in text
        self.write("outlast.toml", text.replace(old, new))

    def expect(self, code, *args, **popen):
        ran = self.outlast(*args, **popen)
        assert ran.code == code and "Traceback" not in ran.out, ran
        return ran

    def sweep(self, code=0, *args, **popen):
        return self.expect(code, "run", *args, **popen)

    def cells(self, *args):
        status = json.loads(self.expect(0, "status", "--json", *args).out)
        return {cell["id"]: cell for cell in status["cells"]}

    def states(self, *args):
        return {name: cell["state"] for name, cell in self.cells(*args).items()}

    def folders(self, kind):
        return sorted(path.name for path in (self.root / ".outlast" / kind).glob("*"))

    def await_lines(self, name, count=1):
        wait_until(lambda: len(self.lines(name)) >= count)

    def await_output(self, process, text):
        wait_until(lambda: text in self.output(process) or process.poll() is not None)
        assert text in self.output(process)

    def stop(self, process, number=signal.SIGKILL):
        """Signal a runner, and wait until all that it started has gone too."""
        process.send_signal(number)
        ran = self.finish(process)
        wait_until(lambda: not self.leftovers(), 5)
        return ran


class Repository:
    def __init__(self, project, name="upstream"):
        self.path = project.root / name
        self._numbers = itertools.count()
        self._env = project.env
        self.path.mkdir(parents=True)
        self.git("init", "--initial-branch=main")

    def git(self, *args):
        done = subprocess.run(["git", *args], cwd=self.path, env=self._env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def commit(self, **files):
        for name, text in files.items():
            (self.path / name).write_text(text)
        self.git("add", "--all")
        self.git("commit", "--allow-empty", f"--message=change {next(self._numbers)}")
        return self.git("rev-parse", "HEAD")


class Terminal:
    """A command on a controlling terminal of 80 columns."""

    def __init__(self, project, *argv):
        self._screen, device = pty.openpty()
        fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("HHHH", 24, 80, 0, 0))
        env = {name: value for name, value in project.env.items() if name not in ("COLUMNS", "NO_COLOR")}
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), device)
        self.process = project.start(*argv, env=env | {"TERM": "xterm"}, preexec_fn=_take_terminal, **streams)
        os.close(device)
        self.raw = b""

    def type(self, keys):
        os.write(self._screen, keys.encode())

    def text(self):
        """All that it has been sent so far, less the escape sequences."""
        with contextlib.suppress(OSError):  # once the command has left
            while select.select([self._screen], [], [], 0)[0]:
                self.raw += os.read(self._screen, 1 << 16)
        return re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", self.raw.decode(errors="replace"))

    def await_text(self, pattern):
        return wait_until(lambda: re.search(pattern, self.text()))

    def finish(self):
        wait_until(lambda: (self.text(), self.process.poll())[1] is not None)
        self.text()
        return self.process.returncode

    def hang_up(self):
        os.close(self._screen)


def _take_terminal():
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTSTP):
        signal.signal(number, signal.SIG_DFL)
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)


def outcomes(cell):
    return [attempt["outcome"] for attempt in cell["attempts"]]


def most_at_once(marks):
    """Commands write a line that begins with `+` when they start, and one with `-` when they end."""
    return max(itertools.accumulate(1 if mark[0] == "+" else -1 for mark in marks))


def runs(project):
    """The cell's `plan` and the commit of each run of `FOLLOWING`."""
    return [tuple(line.split()) for line in project.lines("ran")]


def blocks(page, language):
    """The code blocks of a page of the docs."""
    text = (REPOSITORY / "docs" / f"{page}.md").read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def stand_in_for_make(project, script):
    """A `make` that runs this script, with the PREFIX that it is given."""
    head = "#!/bin/sh -e\nfor word; do PREFIX=${word#PREFIX=}; done\n"
    project.write("bin/make", head + script).chmod(0o755)
    project.env["PATH"] = f"{project.root}/bin:{project.env['PATH']}"
