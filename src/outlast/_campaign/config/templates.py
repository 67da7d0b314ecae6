"""The `$name` that outlast itself expands in some keys, with no shell."""

import re
import string
from collections.abc import Collection, Mapping

from outlast._campaign.config.parse import Mistake
from outlast._campaign.config.spec import Values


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
            raise Mistake(
                key, f"${name} has a value only once the run starts; use it in a command or in `prepare`"
            )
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
