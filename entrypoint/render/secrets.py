"""Finds the secrets that --env and a patch would write into a launch file."""

import re
from collections.abc import Iterator
from typing import Any

from entrypoint import secret
from entrypoint.render.site import Site
from trainer.config.values import looks_secret

# The forms of Hugging Face's and W&B's tokens, and of an AWS key's id.
TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}|\bwandb_v1_\w{30,}|^[0-9a-f]{40}$|\bA[KS]IA[A-Z0-9]{16}\b")
_CREDENTIAL = re.compile(
    r"://[^\s/:@]*:\S+@"  # A password in an address.
    r"|(?i:(token|key|secret|password|signature)=\S|\b(bearer|basic)( |%20)\S{8})"  # In a query, a flag or a header.
    r"|\b(hf_|gh[pousr]_|wandb_v1_|AKIA|ASIA)[A-Za-z0-9]{16}"  # How some issuers begin their keys.
)
_ASSIGNMENT = re.compile(r"(?:^|[=,]|^-e)([A-Za-z_]\w*)=(?=[^,])")
_YAML_PAIR = re.compile(r"""(\w+)["']?: +(\S.*)""")


def written_secrets(site: Site) -> list[str]:
    """Returns the names of the variables whose name or value looks like a secret's."""
    names = [name for name, value in _variables(site) if name != secret.VARIABLE and _is_secret(name, value)]
    return list(dict.fromkeys(names))


def _is_secret(name: str, value: str) -> bool:
    return bool(value) and bool(looks_secret(name) or TOKEN.search(value) or _CREDENTIAL.search(value))


def _variables(site: Site) -> Iterator[tuple[str, str]]:
    yield from site.variables.items()
    yield from _of_kubernetes(site.patch)
    environment = site.patch.get("Environment")
    if isinstance(environment, dict):
        yield from ((str(name), str(value or "")) for name, value in environment.items())
    # As in docker run --env=NAME=VALUE, and Slurm's --export=ALL,NAME=VALUE.
    words = [*site.patch.get("docker", []), *site.patch.get("srun", []), *site.patch.get("sbatch", {}).values()]
    for word in map(str, words):
        for assignment in _ASSIGNMENT.finditer(word):
            yield assignment[1], word[assignment.end() :]


def _of_kubernetes(patch: Any) -> Iterator[tuple[str, str]]:
    """Yields the variables of a patch's containers and of Ray's runtime environment, at any depth."""
    if isinstance(patch, list):
        for item in patch:
            yield from _of_kubernetes(item)
    elif isinstance(patch, dict):
        if patch.get("name") and patch.get("value"):
            yield str(patch["name"]), str(patch["value"])
        if patch.get("runtimeEnvYAML"):
            yield from _YAML_PAIR.findall(str(patch["runtimeEnvYAML"]))
        yield from _of_kubernetes(list(patch.values()))
