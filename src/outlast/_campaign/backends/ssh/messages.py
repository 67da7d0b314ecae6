"""What the runner and an agent tell each other."""

from typing import Literal, NamedTuple

from outlast._campaign.backends.interface import Ending, Usage
from outlast._campaign.supervisor.requests import Run
from outlast._remote.data import Codec

UNSHARED = "if it shares no file system, give the partition a `folder`"


class Start(NamedTuple):
    token: str
    request: Run  # with the runner's paths. A relative `workdir` is from the agent's folder
    cpus: dict[str, int]
    shared: bool  # the host must see the scratch folder, or else it makes one for this command


class Cancel(NamedTuple):
    token: str


class Ready(NamedTuple):
    pass


class Wrote(NamedTuple):
    """The next piece of a file."""

    token: str
    kind: Literal["log", "setup_log", "output"]
    data: bytes
    path: str = ""  # of an output file, below $OUTLAST_OUTPUT


class Finished(NamedTuple):
    """A command has ended, and the last piece of its last file has been sent."""

    token: str
    ending: Ending


class Said(NamedTuple):
    warning: str


CODEC = Codec([Start, Cancel, Ready, Wrote, Finished, Said, Run, Ending, Usage])
