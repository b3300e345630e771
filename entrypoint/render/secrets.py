"""Finds the secrets that --env and a patch would write into a launch file."""

import re
from collections.abc import Iterator

from entrypoint import secret
from entrypoint.render.site import Site
from trainer.config.values import looks_secret

# The forms of Hugging Face's and W&B's tokens, of an AWS key's id, and of an address with a password.
TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}|\bwandb_v1_\w{30,}|^[0-9a-f]{40}$|\bA[KS]IA[A-Z0-9]{16}\b")
_CREDENTIALS = re.compile(r"://[^/\s:]*:[^/\s]+@|(?i:\b(bearer|basic) \S{8,})")
_ASSIGNMENT = re.compile(r"(?:^|[=,]|^-e)([A-Za-z_]\w*)=(?=[^,])")


def written_secrets(site: Site) -> list[str]:
    """Returns the names of the variables whose name or value looks like a secret's."""
    names = [name for name, value in _variables(site) if name != secret.VARIABLE and _is_secret(name, value)]
    return list(dict.fromkeys(names))


def _is_secret(name: str, value: str) -> bool:
    return bool(value) and bool(looks_secret(name) or TOKEN.search(value) or _CREDENTIALS.search(value))


def _variables(site: Site) -> Iterator[tuple[str, str]]:
    yield from site.variables.items()
    environment = site.patch.get("Environment")
    if isinstance(environment, dict):
        yield from ((str(name), str(value or "")) for name, value in environment.items())
    # As in docker run --env=NAME=VALUE, and Slurm's --export=ALL,NAME=VALUE.
    words = [*site.patch.get("docker", []), *site.patch.get("srun", []), *site.patch.get("sbatch", {}).values()]
    for word in map(str, words):
        for assignment in _ASSIGNMENT.finditer(word):
            yield assignment[1], word[assignment.end() :]
