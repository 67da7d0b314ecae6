"""The ways in which an `outlast` command gives up, each with its exit code."""

from enum import IntEnum


class Exit(IntEnum):
    PASSED = 0
    FAILED = 1
    BAD_INPUT = 2
    BUSY = 3
    CANNOT_GO_ON = 4
    TRY_AGAIN = 75


class CampaignError(Exception):
    """Shown to the user as one message, without a traceback."""

    exit = Exit.CANNOT_GO_ON


class BadInput(CampaignError):
    exit = Exit.BAD_INPUT


class Busy(CampaignError):
    exit = Exit.BUSY


class Unreachable(CampaignError):
    exit = Exit.TRY_AGAIN


class Stop(BaseException):
    """The runner was told to stop, and has. `code` is its exit code."""

    def __init__(self, code: int, why: str) -> None:
        super().__init__(why)
        self.code = code
