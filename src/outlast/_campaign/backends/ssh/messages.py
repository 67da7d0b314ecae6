"""What the runner and an agent tell each other."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from outlast._campaign.backends.interface import Ending

UNSHARED = "if it shares no file system, give the partition a `folder`"


class Message(Struct, tag=True):
    def plain(self) -> Any:
        return msgspec.to_builtins(self, builtin_types=(bytes,))


class Start(Message):
    token: str
    setup: list[str]
    argv: list[str]
    teardown: list[str]
    env: dict[str, str]
    workdir: str  # from the agent's folder, unless it is absolute
    timeout: float | None
    shared: bool  # the host must see the scratch folder, or else it makes one for this command


class Cancel(Message):
    token: str


class Ready(Message):
    pass


class Wrote(Message):
    """The next piece of a file."""

    token: str
    file: Literal["log", "setup_log"] | list[str]  # or the parts of a path below $OUTLAST_OUTPUT
    data: bytes


class Finished(Message):
    """After the last piece of the last file."""

    token: str
    ending: Ending


class Said(Message):
    warning: str


ToAgent = Start | Cancel
FromAgent = Ready | Wrote | Finished | Said
