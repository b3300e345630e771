"""This process's limit on open files."""

import resource

_ENOUGH_OPEN_FILES = 65535


def raise_open_file_limit() -> None:
    """Raises the soft limit, which is often only 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < hard:
        wanted = min(hard, _ENOUGH_OPEN_FILES)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
