"""Finding this process's cgroups, of version 1 or 2."""

from outlast._system.unpatched import kernel_text


def folders(controller: str, root: str = "") -> list[str]:
    """Where this process's group and its ancestors would be, nearest first.

    Some may not exist: a container sees its own group at the top, under the name that the host has for it.
    """
    found = []
    for line in kernel_text(f"{root}/proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            parts = [f"{root}/sys/fs/cgroup", *filter(None, [controllers, *group.split("/")])]
            top = 2 if controllers else 1
            found += ["/".join(parts[:end]) for end in range(len(parts), top - 1, -1)]
    return found
