"""pytest-randomly: one seed for the main process, spawned workers and the commands that reproduce a failure."""

from typing import Any

from outlast._pytest.compat.plugins import Adapter


class Randomly(Adapter):
    name = "randomly"

    def applies(self) -> bool:
        return hasattr(self.config.option, "randomly_seed")

    def data_for_spawned(self) -> Any:
        return self.config.option.randomly_seed

    def reproduction_arguments(self) -> list[str]:
        return [f"--randomly-seed={self.config.option.randomly_seed}", "--randomly-dont-reorganize"]

    def spawned(self, data: Any) -> None:
        self.config.workerinput["randomly_seed"] = data


ADAPTER = Randomly
