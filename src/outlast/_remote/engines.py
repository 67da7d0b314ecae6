"""The commands that start a supervisor on a machine, and what ssh's complaints mean. Slurm's are in `slurm.py`."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

# What a client sees of a server that has too many logins in progress (MaxStartups), be it the host or a jump host.
_TURNED_AWAY = re.compile(
    r"(kex|ssh)_exchange_identification|Exceeded MaxStartups|Connection (closed|reset) by \S+ port"
)
_REFUSED = re.compile(r"Permission denied \(|Too many authentication failures|outlast cannot answer")
_WILL_NOT_MEND = re.compile(
    r"Host key verification failed|Could not resolve hostname|open failed|Connection refused"
)


class Engine(NamedTuple):
    name: str  # of the machine, for messages
    command: list[str]
    names_itself: bool = False  # the engine chooses the machine, so its name is known once it has answered
    environment: Mapping[str, str | None] = {}  # changes to this process's, in which None removes a variable
    is_ssh: bool = False


def supervisor_command(python: str) -> list[str]:
    # No word needs quoting, so a prefix may run them as they are or hand them to a shell.
    return [python, "-P", "-m", "outlast._remote.supervisor"]


def prefix(words: Sequence[str], python: str) -> Engine:
    engine = Engine(shlex.join(words) or "this machine", [*words, *supervisor_command(python)])
    return (
        engine._replace(environment=no_prompts(), is_ssh=True)
        if words and Path(words[0]).name == "ssh"
        else engine
    )


def ssh(words: Sequence[str], python: str) -> Engine:
    """An engine for a host. `words` are ssh's options, if any, and then the host."""
    *options, host = words
    # The remote shell is to expand a leading ~, and nothing else.
    command = re.sub(r"^'~/", "~/'", shlex.join(supervisor_command(python)))
    return Engine(host, ["ssh", "-T", *options, "--", host, command], environment=no_prompts(), is_ssh=True)


def was_turned_away(said: str) -> bool:
    """Whether ssh was dropped before it tried to log in, so that it is safe and worthwhile to try again at once."""
    return bool(_TURNED_AWAY.search(said)) and not (_REFUSED.search(said) or _WILL_NOT_MEND.search(said))


def was_refused(said: str) -> bool:
    """Whether ssh could not log in. Each further try would count towards locking the account."""
    return bool(_REFUSED.search(said))


def no_prompts() -> dict[str, str]:
    """Variables that keep ssh from answering a prompt with an empty password, as it does when it has no terminal.

    BatchMode would not reach the ssh that connects to a jump host, or one that git starts.
    """
    if os.environ.get("SSH_ASKPASS") and os.environ.get("SSH_ASKPASS_REQUIRE") in ("force", "prefer"):
        return {}  # the user has a program that answers
    return {
        "SSH_ASKPASS": str(Path(__file__).with_name("askpass.sh")),
        "SSH_ASKPASS_REQUIRE": "force",
        "DISPLAY": os.environ.get("DISPLAY") or "none",  # which OpenSSH needs instead, before 8.4
    }
