"""How a job ended, from what Slurm and the wrapper say of it. No I/O."""

import dataclasses
import signal

from outlast._campaign.backends.interface import Command, Ending
from outlast._campaign.backends.slurm.dialect import ENDED_BY_ITSELF, Row
from outlast._campaign.backends.slurm.files import Record
from outlast._system import oom
from outlast._system.processes import describe_exit
from outlast._system.quantities import format_duration


def decide(command: Command, row: Row | None, record: Record | None) -> Ending | None:
    """How a job ended, or None if its record is missing. `row` is final, or None if Slurm has forgotten the job."""
    if row and row.state == "TIMEOUT":
        return Ending("timeout", f"timeout: Slurm ended job {row.job_id} at its time limit (TIMEOUT)")
    if row and row.state == "OUT_OF_MEMORY":
        return Ending("lost", f"killed by {oom.KILLER}: Slurm job {row.job_id} ended as {row.state}")
    if row and row.state not in ENDED_BY_ITSELF:
        return Ending("lost", f"Slurm job {row.job_id} ended as {row.state}")
    if row and row.signal:
        return Ending("lost", f"Slurm job {row.job_id} ended as {_describe(row)}")
    # A record that Slurm contradicts is from an earlier start of a requeued job.
    if record is None or (row and (record.outcome == "0") != (row.state == "COMPLETED")):
        return None
    return dataclasses.replace(_recorded(command, record), usage=record.usage).of_part(record.part)


def _recorded(command: Command, record: Record) -> Ending:
    if record.outcome == "no-workdir":
        return Ending("failed", f"cannot enter the folder {command.workdir} on the node")
    if record.outcome == "no-server":
        return Ending("failed", "all that it left running had ended before the run did")
    if record.outcome == "timeout":
        # The limit of an adopted job may have been raised or removed since it was submitted.
        limit = min(command.timeout or record.seconds, record.seconds)
        return Ending("timeout", f"timeout after {format_duration(limit)}", record.seconds)
    status = int(record.outcome)
    if status == 0:
        return Ending("passed", None, record.seconds)
    reason = describe_exit(status)
    if record.oom:
        reason = f"killed by {oom.KILLER}"
    elif status - 128 in list(signal.Signals):
        reason = f"killed by {describe_exit(128 - status)} ({reason})"
    return Ending("failed", reason, record.seconds, status=status)


def without_record(command: Command, job_id: str | None, row: Row | None) -> Ending:
    """How a job that left no record ended. Never a pass, since its log may be cut short."""
    if row is None:
        job = f"job {job_id}" if job_id else "the job"
        return Ending("lost", f"Slurm no longer knows {job}, which left no result")
    missing = f"its result never appeared in {command.log.parent}: can the nodes write there?"
    return Ending("lost", f"Slurm job {row.job_id} ended as {_describe(row)}, but {missing}")


def _describe(row: Row) -> str:
    details = [describe_exit(-row.signal or row.status)] if row.signal or row.status else []
    if row.reason not in ("", "None", "NonZeroExitCode"):
        details.append(row.reason)
    return f"{row.state} ({', '.join(details)})" if details else row.state
