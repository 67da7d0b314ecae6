"""The questions that code can ask about a path without reading it, and their answers."""
# ruff: noqa: PTH118

import os
import stat

from outlast._pytest.inputs.project import Project
from outlast._system.unpatched import real

MISSING = "missing"
EXISTS, SIZE, LINK, LISTING, MODULE = "exists", "size", "link", "listing", "module"


def answer(project: Project, question: str, path: str) -> str:
    """The answer as it is now. That for a listing is its names, joined by slashes."""
    try:
        if question == LISTING:
            return "/".join(project.entries(path))
        if question == LINK:
            return project.without_paths(real.readlink(path))
        if question == MODULE:
            return _forms_of_module(path)
        status = real.stat(path)
    except (OSError, ValueError):
        return MISSING
    if stat.S_ISDIR(status.st_mode):
        return "folder"
    kind = "program" if status.st_mode & stat.S_IXUSR else "file"
    return f"{kind} of {status.st_size} bytes" if question == SIZE else kind


def _forms_of_module(path: str) -> str:
    """The files that an import could take for the module at this path, which has no suffix."""
    folder, module = os.path.split(path)
    forms = [
        name
        for name in real.listdir(folder)
        if name == module or (name.startswith(f"{module}.") and name.endswith((".py", ".pyc", ".so")))
    ]
    if module in forms and real.access(os.path.join(path, "__init__.py"), os.F_OK):
        forms.append("__init__.py")
    return "/".join(sorted(forms))
