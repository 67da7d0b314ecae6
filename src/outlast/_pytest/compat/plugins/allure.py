"""allure-pytest, which would empty its folder again in each spawned worker."""

from outlast._pytest.compat.plugins import Adapter


class Allure(Adapter):
    name = "allure"

    def needs_every_test(self) -> str | None:
        return (
            "Allure's report needs them all"
            if getattr(self.config.option, "allure_report_dir", None)
            else None
        )

    def spawned_configuring(self) -> None:
        self.config.option.clean_alluredir = False


ADAPTER = Allure
