"""The `$name` that outlast itself expands in some keys, such as `env` and `timeout`, with no shell."""

import os
import re
import string
from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence

from msgspec.structs import replace

from outlast._campaign.config.cells import Cell
from outlast._campaign.config.job import Job
from outlast._campaign.config.parse import Mistake
from outlast._campaign.config.values import Timeout, Values
from outlast._system.quantities import parse_duration


def fill(text: str, variables: Mapping[str, str]) -> str:
    """Expand `$name` and `${name}`; `$$` is a dollar sign."""
    return string.Template(text).substitute(variables) if "$" in text else text


def names_in(template: str) -> set[str]:
    return set(string.Template(template).get_identifiers())


def check_template(key: str, text: str, known: Collection[str]) -> None:
    if not (template := string.Template(text)).is_valid():
        cause = "only $name and ${name} are expanded here; write $$ for a dollar sign"
        raise Mistake(key, f"{text!r}: {cause}")
    for name in template.get_identifiers():
        if name not in known and name.startswith(("OUTLAST_PORT_", "OUTLAST_CPUS")):
            cause = "has a value only once the run starts; use it in a command or in `prepare`"
            raise Mistake(key, f"${name} {cause}")
        if name not in known:
            raise Mistake(key, f"${name} is no axis, no variable of outlast's, and not in the environment")


def with_env(template: str, env: Values) -> str:
    """The template with each of these variables replaced by its own template. Any other `$` stays as it is."""

    def replaced(found: re.Match[str]) -> str:
        if (value := env.get(found["named"] or found["braced"])) is None:
            return found[0]
        # In braces, so that a name at its end does not run into the text that follows.
        return string.Template.pattern.sub(
            lambda it: f"${{{it['named']}}}" if it["named"] else it[0], value.text
        )

    return string.Template.pattern.sub(replaced, template)


def fill_timeouts(key: str, job: Job, cells: Sequence[Cell]) -> None:
    """Give each cell the limits that its variables name."""
    limits = {"timeout": job.timeout, "build_timeout": job.build_timeout}
    limits |= {f"ladder[{index}].timeout": rung.timeout for index, rung in enumerate(job.ladder)}
    templates = {name: limit.template for name, limit in limits.items() if limit and limit.template}
    if not templates:
        return
    variants: dict[tuple[object, ...], Job] = {}
    for cell, spec in [(cell, cell.spec) for cell in cells]:
        variables = ChainMap(cell.variables, os.environ)
        for name, template in templates.items():
            check_template(f"{key}.{name}", template, variables)
            try:
                limits[name] = Timeout(parse_duration(fill(template, variables)))
            except ValueError as error:
                raise Mistake(f"{key}.{name}", f"for {cell.id}: {error}") from None
        if (shape := (id(spec), *limits.values())) not in variants:
            timeout, build_timeout, *of_rungs = limits.values()
            ladder = [replace(rung, timeout=limit) for rung, limit in zip(job.ladder, of_rungs, strict=True)]
            variants[shape] = replace(spec, timeout=timeout, build_timeout=build_timeout, ladder=ladder)
        cell.spec = variants[shape]
