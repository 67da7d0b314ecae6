"""What every result depends on and is no file of the project's: variables, arguments, versions and the machine.

Each fact is a subject, in words for the user, and a digest. The lists here hold what is harmless, so whatever they
do not know makes tests run.
"""

import contextlib
import fnmatch
import hashlib
import os
import platform
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import pytest

import outlast
from outlast._pytest.inputs.digests import Digests
from outlast._pytest.inputs.project import Project
from outlast._system.machine import cpu_model
from outlast._system.unpatched import kernel_text

# They differ between shells, logins and the jobs of a CI service or a batch system.
_SESSION_VARIABLES = """
    _ PWD OLDPWD SHLVL PS[0-9] PROMPT_COMMAND HIST* LS_COLORS LESS* PAGER EDITOR VISUAL MAIL HOSTNAME TMPDIR
    COLUMNS LINES COLORTERM TERM TERM_* TMUX* STY WINDOW* KITTY_* ALACRITTY_* WEZTERM_* ITERM_* KONSOLE_* VTE_*
    GNOME_TERMINAL_* WT_* VSCODE_* GIT_ASKPASS SSH_* GPG_TTY XDG_SESSION_* DBUS_* KRB5CCNAME INVOCATION_ID
    JOURNAL_STREAM SYSTEMD_EXEC_PID MAKEFLAGS MFLAGS MAKELEVEL MAKE_TERM* UV_RUN_* PYTHONDONTWRITEBYTECODE
    PYTHONUNBUFFERED PYTEST_ADDOPTS
    GITHUB_* RUNNER_* ACTIONS_* ImageVersion CI_* GITLAB_* BUILD_ID BUILD_NUMBER BUILD_TAG BUILD_URL
    BUILD_DISPLAY_NAME BUILD_BUILD* BUILD_SOURCE* JOB_* RUN_*_URL JENKINS_* HUDSON_* EXECUTOR_NUMBER NODE_NAME
    NODE_LABELS STAGE_NAME WORKSPACE* BRANCH_NAME CHANGE_* GIT_BRANCH GIT_*COMMIT BUILDKITE_* CIRCLE_* AGENT_* SYSTEM_*
    SLURM* SRUN_* PBS_* LSB_*
""".split()  # noqa: SIM905
_OWN_VARIABLES = ("PYTEST_XDIST_", "PYTEST_CURRENT_TEST", "PYTEST_VERSION")
# They choose tests by their place, or say how results are shown or how the work is spread.
_HARMLESS_OPTIONS = frozenset(
    """
    file_or_dir pyargs deselect ignore ignore_glob lf last_failed_no_failures failedfirst newfirst maxfail stepwise
    stepwise_skip stepwise_reset collectonly continue_on_collection_errors cacheclear basetemp rootdir inifilename
    verbose quiet tbstyle xfail_tb reportchars color code_highlight no_header no_summary fold_skipped
    force_short_summary disable_warnings showlocals showcapture fulltrace durations durations_min xmlpath junitprefix
    log_file log_file_mode debug htmlpath report_log json_report_file numprocesses maxprocesses dist distload tx
    testrunuid
    """.split()  # noqa: SIM905
)
_OWN_OPTIONS_THAT_MATTER = re.compile("outlast_(timeout|runner|keep|share|devices|memory|threads|mpi|strays)")
_DRIVERS = ("/proc/driver/nvidia/version", "/sys/module/amdgpu/version")
_DEVICE_FILES = ("nvidia[0-9]*", "kfd", "dri/render*", "accel/*")
_GPU_CLASSES = ("0x03", "0x12")  # PCI's display controllers and accelerators


def digest_of(value: object) -> str:
    """A digest, so that no variable's value is kept: it may be a secret."""
    return hashlib.blake2b(ascii(value).encode(), digest_size=10).hexdigest()


class Variables:
    """The environment as pytest found it. Native code and children read it unseen, so nearly all of it counts."""

    def __init__(self, project: Project, ignored: Sequence[str], environment: Mapping[str, str]) -> None:
        self._project, self._environment = project, dict(environment)
        self._ignored = re.compile("|".join(map(fnmatch.translate, [*_SESSION_VARIABLES, *ignored])))

    def take_as(self, name: str, value: str | None) -> None:
        """Give a variable that outlast has set the value that the user gave it."""
        self._environment.pop(name, None)
        if value is not None:
            self._environment[name] = value

    def facts(self) -> dict[str, str]:
        return self.named(name for name in self._environment if not self._ignored.match(name))

    def named(self, names: Iterable[str]) -> dict[str, str]:
        return {f"${name}": self.state(name) for name in names if not name.startswith(_OWN_VARIABLES)}

    def state(self, name: str) -> str:
        value = self._environment.get(name)
        if value and name.endswith("_VISIBLE_DEVICES") and value != "-1":
            return digest_of(value.count(","))  # a batch system gives each job others of the same kind
        return digest_of(value and self._project.without_paths(value))


def of_the_run(config: pytest.Config, project: Project, variables: Variables) -> dict[str, str]:
    plugins = sorted(each.project_name for _, each in config.pluginmanager.list_plugin_distinfo())
    facts: dict[str, object] = {
        "the version of Python, pytest or outlast": (sys.version, pytest.__version__, outlast.__version__),
        "Python's options": (sys.flags.optimize, sys.flags.dev_mode, sys.flags.utf8_mode, sys.warnoptions),
        "the set of plugins": plugins,
        "the working directory": project.name(str(config.invocation_params.dir)),
        "the configuration file": config.inipath and Digests({}).now(str(config.inipath)),
        "the processor": (platform.machine(), cpu_model()),
        "the GPU or its driver": _devices(),
        **_installed(project),
    }
    return {subject: digest_of(value) for subject, value in facts.items()} | variables.facts()


def programs(project: Project, path: Sequence[str]) -> str:
    """The names and sizes of the programs that a child can find, other than those of Python's environment."""
    found = []
    for folder in path:
        if project.name(folder).startswith("/") or sys.prefix == sys.base_prefix:
            with contextlib.suppress(OSError), os.scandir(folder) as entries:
                found += [(entry.name, entry.stat().st_size) for entry in entries if entry.is_file()]
    return digest_of(sorted(found))


def of_options(options: Mapping[str, object], project: Project) -> dict[str, str]:
    return {
        f"the option {name}": digest_of(
            project.without_paths(re.sub(" at 0x[0-9a-f]+", "", _sorted_text(value)))
        )
        for name, value in options.items()
        if name not in _HARMLESS_OPTIONS
        and (not name.startswith("outlast") or _OWN_OPTIONS_THAT_MATTER.match(name))
    }


def _sorted_text(value: object) -> str:
    return ascii(sorted(map(ascii, value)) if isinstance(value, set | frozenset) else value)


def _installed(project: Project) -> dict[str, object]:
    """The version of each distribution. The project's own changes with each commit, and is known by its files."""
    found: dict[str, object] = {}
    for folder in filter(os.path.isdir, dict.fromkeys([*sys.path, *project.site_folders])):
        for entry in os.listdir(folder):  # noqa: PTH208
            if entry.endswith((".dist-info", ".egg-info")):
                name, _, version = entry.partition("-")
                found.setdefault(
                    f"the package {name}", None if entry in project.local_distributions else version
                )
    return found


def _devices() -> object:
    models = {
        (kernel_text(device / "vendor"), kernel_text(device / "device"))
        for device in Path("/sys/bus/pci/devices").glob("*")
        if kernel_text(device / "class").startswith(_GPU_CLASSES)
    }
    counts = [len(list(Path("/dev").glob(pattern))) for pattern in _DEVICE_FILES]
    return sorted(models), counts, [kernel_text(file) for file in _DRIVERS]
