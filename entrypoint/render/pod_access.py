"""Whether a Ray cluster's pods can reach the job's folders and services."""

from pathlib import Path

from entrypoint.render import job_script, pods, trackers
from entrypoint.render.request import Request
from trainer.errors import InputError
from trainer.storage import hub
from trainer.util import console


def check_access(request: Request) -> None:
    """Refuses a job whose pods cannot reach its folders, and warns where they may lack a key or a role."""
    head = pods.template(request, "head", request.name)
    worker = pods.template(request, "worker", request.name)
    _check_folders(request, head, worker)
    _warn_of_missing_keys(request, head, worker)


def _check_folders(request: Request, head: pods.Pod, worker: pods.Pod) -> None:
    config = request.config
    cache = Path(config.data.cache)
    workers_folders = request.folders()
    if not request.fetches_data:
        workers_folders.pop(cache, None)
    prepared_folders = [path for path in job_script.inputs_by_source(request) if not path.startswith("s3://")]
    heads_folders = {Path(path): True for path in (config.run.dir, *prepared_folders)}
    for role, pod, folders in (("worker", worker, workers_folders), ("head", head, heads_folders)):
        for path, is_written in folders.items():
            places = pods.mounted(pod, lasting=path != cache)
            if not any(map(path.is_relative_to, places)):
                where = " or ".join(map(str, places)) or "any mount"
                raise InputError(f"{path} is not under {where}, where the {role} has a lasting volume. See --mount.")
            if is_written and pods.is_read_only(pod, path):
                raise InputError(f"The {role} writes to {path}, but the patch has readOnly for that volume or mount.")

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

    for tracker in trackers.lacking_keys(log, pods.variables(worker)):
        if not pods.may_have(worker, tracker.keys[0]):
            console.warn(f"{tracker.describe_missing_key()} {_remedy(tracker.keys[0])}")
    has_sidecar = len(worker["spec"]["containers"]) > 1
    if not (has_sidecar or worker["spec"].get("hostNetwork")):
        request.warn_of_loopback(pods.variables(worker), "Give an address that the pods can reach.")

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
