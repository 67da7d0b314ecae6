"""pytest-randomly: the commands that reproduce a failure need the run's seed."""

from outlast._pytest.compat.plugins import Adapter


class Randomly(Adapter):
    name = "randomly"

    def applies(self) -> bool:
        return hasattr(self.config.option, "randomly_seed")

    def reproduction_arguments(self) -> list[str]:
        return [f"--randomly-seed={self.config.option.randomly_seed}", "--randomly-dont-reorganize"]


ADAPTER = Randomly
