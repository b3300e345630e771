"""Whether a Ray cluster's pods can reach the job's folders and services, and whether a secret is in the manifest."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from entrypoint import secret
from entrypoint.render import job_script, pods
from entrypoint.render.request import Request
from trainer.config.values import looks_secret
from trainer.errors import InputError
from trainer.util import console, hub

_MLFLOW_LOGINS = ("MLFLOW_TRACKING_TOKEN", "MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_AWS_SIGV4")
_CREDENTIAL = re.compile(
    r"://[^\s/:@]*:\S+@"  # A password in an address.
    r"|(?i:(token|key|secret|password|signature)=\S|\b(bearer|basic)( |%20)\S{16})"  # In a query, a flag or a header.
    r"|\b(hf_|gh[pousr]_|wandb_v1_|AKIA|ASIA)[A-Za-z0-9]{16}"  # How some issuers begin their keys.
)
_YAML_PAIR = re.compile(r"""(\w+)["']?: +(\S.*)""")


def check_access(request: Request) -> None:
    """Refuses a job whose pods cannot reach its folders, and warns where they may lack a key or a role."""
    head = pods.template(request, "head", request.name)
    worker = pods.template(request, "worker", request.name)
    _check_folders(request, head, worker)
    _warn_of_missing_keys(request, head, worker)


def _check_folders(request: Request, head: pods.Pod, worker: pods.Pod) -> None:
    config = request.config
    cache = Path(config.data.cache)
    needs = [("worker", worker, path) for path in request.folders() if path != cache or request.fetches_data]
    needs += [("head", head, Path(path)) for path in (config.run.dir, *job_script.inputs_by_source(request))]
    for role, pod, path in needs:
        places = pods.mounted(pod, lasting=path != cache)
        if path.is_absolute() and not any(map(path.is_relative_to, places)):
            where = " or ".join(map(str, places)) or "any mount"
            raise InputError(f"{path} is not under {where}, where the {role} has a lasting volume. See --mount.")

    for name in _inputs(request):
        is_local = "://" not in name and not hub.is_hub_id(name)
        if is_local and not any(map(Path(name).is_relative_to, pods.mounted(head))):
            console.warn(f"--prepare {name} is on none of the head's volumes, nor does it begin with a source's name.")
    if pods.volume_at(head, Path(config.run.dir)) != pods.volume_at(worker, Path(config.run.dir)):
        console.warn(f"The head and the workers have different volumes for {config.run.dir}. Patch both.")


def _warn_of_missing_keys(request: Request, head: pods.Pod, worker: pods.Pod) -> None:
    """The head reads the hub and S3 too, but only a worker talks to the trackers."""
    log = request.config.log
    if not (pods.may_have(head, "HF_TOKEN") and pods.may_have(worker, "HF_TOKEN")):
        request.warn_of_token(_remedy("HF_TOKEN"))

    wandb_is_online = log.wandb_project and pods.variables(worker).get("WANDB_MODE") not in ("offline", "disabled")
    if wandb_is_online and not pods.may_have(worker, "WANDB_API_KEY"):
        console.warn(f"log.wandb_project is set, and the job has no WANDB_API_KEY. {_remedy('WANDB_API_KEY')}")

    has_mlflow_server = str(log.mlflow_uri).startswith(("http:", "https:"))
    if has_mlflow_server and not any(pods.may_have(worker, name) for name in _MLFLOW_LOGINS):
        remedy = _remedy("MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD,")
        console.warn(f"The job has no login for MLflow, which it needs if the server asks for one. {remedy}")

    uses_aws = request.uses_aws or any("s3://" in name for name in _inputs(request))
    if uses_aws and not (_may_reach_aws(head) and _may_reach_aws(worker)):
        console.warn(
            "The job uses AWS, but the head or the workers have no serviceAccountName. Give it in --patch, or name "
            "a Secret that has AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY with --secret."
        )


def _may_reach_aws(pod: pods.Pod) -> bool:
    has_keys = pods.has_secret(pod) or "AWS_ACCESS_KEY_ID" in pods.variables(pod)
    return has_keys or "serviceAccountName" in pod["spec"]


def _remedy(variables: str) -> str:
    return f"Name a Secret that has {variables} with --secret."


def _inputs(request: Request) -> list[str]:
    return [name for names in job_script.inputs_by_source(request).values() for name in names]


def warn_of_written_secrets(request: Request) -> None:
    """Covers the variables in the patch's own objects. Those of `--env` and `env` are checked for all platforms."""
    for name, value in dict(_written_variables(request.site.patch)).items():
        if name != secret.VARIABLE and (looks_secret(name) or _CREDENTIAL.search(value)):
            console.warn(f"The value of {name} is written into the file. A secret is safer in --secret.")


def _written_variables(patch: Any) -> Iterator[tuple[str, str]]:
    """Yields each name with a value, at any depth."""
    if isinstance(patch, list):
        for item in patch:
            yield from _written_variables(item)
    elif isinstance(patch, dict):
        if patch.get("name") and patch.get("value"):
            yield str(patch["name"]), str(patch["value"])
        if patch.get("runtimeEnvYAML"):
            yield from _YAML_PAIR.findall(str(patch["runtimeEnvYAML"]))
        yield from _written_variables(list(patch.values()))
