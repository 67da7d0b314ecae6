"""Plugins whose source has been read and tested, and that a fork after collection can serve.

Any other plugin gets the general treatment: see `early_checks.py`, and `worker/session_end.py`.
"""

from enum import Flag, auto

from outlast._pytest.compat.hooks import package_of


class Needs(Flag):
    NOTHING = 0
    MUTING = auto()  # its objects write one record of the run, so in a worker they must not hear of results
    FINISH = auto()  # it hands its findings over in a worker's `pytest_sessionfinish`
    NO_CONTROLLER = auto()  # the main process also collects, so it must start there as without xdist
    NO_WORKER = auto()  # and so in a spawned worker
    NO_XDIST = NO_CONTROLLER | NO_WORKER


# By top-level module.
KNOWN = {
    "_hypothesis_pytestplugin": Needs.NOTHING,
    "_pytest": Needs.NOTHING,
    "allure_pytest": Needs.NOTHING,
    "flaky": Needs.FINISH,
    "outlast": Needs.NOTHING,
    "pyfakefs": Needs.NOTHING,
    "pytest_base_url": Needs.NO_WORKER,
    "pytest_bdd": Needs.MUTING | Needs.NO_CONTROLLER,
    "pytest_benchmark": Needs.NO_XDIST,
    "pytest_check": Needs.NOTHING,
    "pytest_cov": Needs.NO_XDIST,
    "pytest_django": Needs.NOTHING,
    "pytest_github_actions_annotate_failures": Needs.MUTING,
    "pytest_html": Needs.MUTING,
    "pytest_instafail": Needs.NOTHING,
    "ctrf": Needs.MUTING,
    "pytest_jsonreport": Needs.MUTING,
    "pytest_metadata": Needs.NOTHING,
    "pytest_randomly": Needs.NOTHING,
    "pytest_reportlog": Needs.MUTING,
    "pytest_retry": Needs.NO_XDIST,
    "pytest_split": Needs.MUTING,
    "pytest_sugar": Needs.NOTHING,
    "random_order": Needs.NOTHING,
    "syrupy": Needs.FINISH | Needs.NO_CONTROLLER,
    "teamcity": Needs.MUTING,
    "testmon": Needs.MUTING | Needs.NO_CONTROLLER,
    "xdist": Needs.NOTHING,
}


def is_known(plugin: object) -> bool:
    return package_of(plugin) in KNOWN


def needs(plugin: object, what: Needs) -> bool:
    return what in KNOWN.get(package_of(plugin), Needs.NOTHING)
