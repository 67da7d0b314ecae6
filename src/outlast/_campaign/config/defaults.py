"""What a job has without writing it: the keys of `[defaults]`, and its services' metrics."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from outlast._campaign.config.job import SERVICE_METRICS, SERVICES, Job
from outlast._campaign.config.metrics import BUILT_IN, UndeclaredMetric
from outlast._campaign.config.rules import useless_keys
from outlast._campaign.config.spec import Spec


def apply_defaults(job: Job, name: str, spec: Spec, document: Mapping[str, Any]) -> None:
    """Give the job the defaults that it can use. Tables are merged by name, and any other key of its own wins."""
    if spec.defaults is None:
        return
    written = document["jobs"][name]
    for key in document["defaults"]:
        default = getattr(spec.defaults, key)
        if isinstance(default, dict):
            setattr(job, key, default | getattr(job, key))
        elif key not in written:
            setattr(job, key, default)
    if "needs" not in written:
        job.needs = [need for need in job.needed if need.job != name]
    blank = Job()
    for key in useless_keys(job).keys() - written.keys():
        setattr(job, key, getattr(blank, key))


def add_service_metrics(job: Job) -> None:
    """Declare `NAME_cpu_time` and `NAME_peak_memory` for each service. The job may have given them bounds."""
    for service in job.services:
        for kind in SERVICE_METRICS:
            metric = job.metrics.get(name := f"{service}_{kind}", UndeclaredMetric())
            if metric.pattern is None and not metric.file:
                own = replace(metric, file=f"{SERVICES}/{service}.json", key=kind, unit=BUILT_IN[kind])
                job.metrics = job.metrics | {name: own}
