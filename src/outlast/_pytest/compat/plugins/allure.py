"""allure-pytest, which would empty its folder again in each spawned worker."""

from outlast._pytest.compat.plugins import Adapter


class Allure(Adapter):
    name = "allure"

    def spawned_configuring(self) -> None:
        self.config.option.clean_alluredir = False


ADAPTER = Allure
