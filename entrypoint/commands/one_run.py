"""Turns the folder of a sweep away from the commands that take one run."""

from entrypoint.sweep.definition import read_sweep
from entrypoint.sweep.report import Report
from trainer.config.load import absolute
from trainer.errors import InputError


def url_of_one_run(name: str) -> str:
    """Returns the absolute path or address of a command's argument. For a sweep, the error says which run to name."""
    url = absolute(name)
    sweep = read_sweep(url)
    if sweep is None:
        return url
    best = Report.read(sweep).best
    if best is None:
        raise InputError(f"{url} holds a sweep. Name the folder of one of its runs, such as {sweep.members[0].name}.")
    raise InputError(f"{url} holds a sweep. Name the folder of one of its runs. The best is {url}/{best.member.name}")
