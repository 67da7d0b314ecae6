"""Drives the Slurm back end without a sweep."""

import asyncio
import contextlib
import inspect
import secrets
import subprocess
import time

from harness import PATIENCE
from outlast._campaign.backends.interface import Command, Output
from outlast._campaign.backends.slurm.backend import SlurmBackend
from outlast._campaign.backends.slurm.cluster import Pace


class Runner:
    """The back end's host. It calls real programs, except those for which `fakes` has a function."""

    def __init__(self, folder, **pace):
        self.folder = folder
        self.backend = SlurmBackend(self, Pace(**pace))
        self.fakes = {}
        self.calls = []
        self.warnings = []
        self.progress = []

    def command(self, script="true", **fields):
        token = secrets.token_hex(6)
        defaults = {
            "token": token,
            "argv": ["/bin/sh", "-ec", script],
            "env": {},
            "workdir": str(self.folder),
            "log": self.folder / f"{token}.log",
            "timeout": None,
        }
        return Command(**defaults | fields)

    def start(self, command):
        return asyncio.create_task(self.backend.run(command, self.progress.append))

    def adopt(self, command, job_id=None, age=0):
        return asyncio.create_task(
            self.backend.adopt(command, self.progress.append, job_id, time.time() - age)
        )

    def play(self, scenario):
        async def bounded():
            try:
                async with asyncio.timeout(PATIENCE):
                    return await scenario()
            finally:
                await self.backend.close()

        return asyncio.run(bounded())

    def run(self, *commands):
        """The commands' endings, side by side."""
        return self.play(lambda: asyncio.gather(*map(self.start, commands)))

    def count(self, program):
        return sum(argv[0] == program for argv in self.calls)

    def warn(self, message):
        self.warnings.append(message)

    async def capture(self, argv, *, env, timeout):
        self.calls.append(argv)
        try:
            async with asyncio.timeout(timeout):
                answer = self.fakes[argv[0]](argv) if argv[0] in self.fakes else self.really(argv, env)
                return await answer if inspect.isawaitable(answer) else answer
        except TimeoutError:
            return Output(None, "", "")

    async def really(self, argv, env=None):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = await asyncio.create_subprocess_exec(*argv, env=env, cwd=self.folder, **pipes)
        try:
            stdout, stderr = await process.communicate()
        except asyncio.CancelledError:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.communicate()
            raise
        return Output(process.returncode, stdout.decode(), stderr.decode())


async def until(condition):
    while not (value := condition()):
        await asyncio.sleep(0.01)
    return value
