"""Carrying the plugins of `pytest.main(plugins=[...])` to spawned workers."""

import pickle
import sys
from types import ModuleType

import pytest

# A plugin with no other hooks, and no fixtures, does all its work in the main process.
_MAIN_PROCESS_HOOKS = (
    *(
        "pytest_runtest_log",
        "pytest_report_header",
        "pytest_report_collectionfinish",
        "pytest_terminal_summary",
    ),
    *(
        "pytest_collectreport",
        "pytest_collectstart",
        "pytest_collection",
        "pytest_itemcollected",
        "pytest_deselected",
    ),
    *("pytest_sessionstart", "pytest_sessionfinish", "pytest_unconfigure", "pytest_warning_recorded"),
    *(
        "pytest_internalerror",
        "pytest_keyboard_interrupt",
        "pytest_configure_node",
        "pytest_testnode",
        "pytest_xdist_",
    ),
)


class GivenPlugins:
    def __init__(self, config: pytest.Config) -> None:
        """Pickle the plugins before they are configured, after which most hold something that cannot be pickled."""
        self.carried: list[str | bytes] = []
        self.refusal: str | None = None
        for plugin in config.invocation_params.plugins or ():
            if isinstance(plugin, str):
                self.carried.append(plugin)
            elif _works_in_workers(config, plugin):
                try:
                    self.carried.append(_portable(plugin))
                except Exception as error:
                    name = getattr(plugin, "__name__", type(plugin).__name__)
                    self.refusal = (
                        f"pytest.main's plugin {name} cannot be sent to a new interpreter ({error})"
                    )

    def take_over(self, carried: list[str | bytes]) -> None:
        """Use the main process's plugins. An agent's spawned workers are to have those, and not the agent's own."""
        self.carried, self.refusal = carried, None


def _works_in_workers(config: pytest.Config, plugin: object) -> bool:
    if any(
        not hook.name.startswith(_MAIN_PROCESS_HOOKS)
        for hook in config.pluginmanager.get_hookcallers(plugin) or ()
    ):
        return True
    holders = [plugin] if isinstance(plugin, ModuleType) else type(plugin).__mro__
    return any(
        type(each).__module__ == "_pytest.fixtures" for holder in holders for each in vars(holder).values()
    )


def _portable(plugin: object) -> str | bytes:
    if isinstance(plugin, ModuleType):
        if plugin.__name__ != "__main__" and plugin.__spec__ and sys.modules.get(plugin.__name__) is plugin:
            return plugin.__name__
    elif b"__main__" not in (data := pickle.dumps(plugin)):
        return data
    raise ValueError("it must come from a module that can be imported")


def rebuild(carried: list[str | bytes]) -> list[object]:
    return [each if isinstance(each, str) else pickle.loads(each) for each in carried]
