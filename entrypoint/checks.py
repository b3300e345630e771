"""Checks of a host against a job. `doctor` shows them all, and the quick ones run before every start."""

import os
import re
import resource
import shutil
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from entrypoint import nccl
from entrypoint.launch import precompile
from entrypoint.launch.environment import has_efa, has_rdma
from entrypoint.neuron import is_simulated
from entrypoint.planning import graph_size
from entrypoint.platforms.base import Platform, in_container
from trainer import console
from trainer.data.corpus import Corpus
from trainer.data.staging import find_in_s3, needs_staging
from trainer.data.tokenizer import load_tokenizer
from trainer.errors import InputError, TrainerError
from trainer.job import Job
from trainer.storage import open_folder

DRIVER_VERSION = Path("/sys/module/neuron/version")
RUNTIME_FOLDER = Path("/opt/aws/neuron/lib")
SHARED_MEMORY = Path("/dev/shm")
MOUNTS = Path("/proc/mounts")
# Driver and runtime of SDK 2.28, 2.29 and 2.30. No later SDK has an image for torch-xla training.
_RELEASED_TOGETHER = {((2, 26), (2, 30)), ((2, 27), (2, 31)), ((2, 28), (2, 32))}
_NETWORK_FILE_SYSTEMS = ("nfs", "lustre", "fuse", "cifs", "ceph", "gpfs", "beegfs", "wekafs", "virtiofs")


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "warn", "fail"]
    text: str


Check = Callable[[Job, Platform], Iterator[Finding]]


def preflight(job: Job, platform: Platform) -> None:
    """So that a mistake is refused before any rank starts."""
    for check in QUICK.values():
        for finding in check(job, platform):
            if finding.level == "fail":
                raise InputError(finding.text)
            if finding.level == "warn":
                console.warn(finding.text)


def findings(check: Check, job: Job, platform: Platform) -> list[Finding]:
    try:
        return list(check(job, platform))
    except (TrainerError, OSError) as error:
        return [Finding("fail", str(error))]


def _on_trainium(job: Job) -> bool:
    return job.layout.device == "neuron" and not is_simulated(os.environ)


def _driver(job: Job, _: Platform) -> Iterator[Finding]:
    if not _on_trainium(job):
        return
    libraries = [path.resolve().name.removeprefix("libnrt.so.") for path in RUNTIME_FOLDER.glob("libnrt.so.*")]
    runtime = max(libraries, key=len, default="")
    driver = DRIVER_VERSION.read_text().strip() if DRIVER_VERSION.exists() else ""
    host, image = (tuple(map(int, re.findall(r"\d+", version)[:2])) for version in (driver, runtime))
    if len(host) < 2 or len(image) < 2:
        yield Finding("warn", "The versions of Neuron's driver and runtime cannot both be read, so were not compared.")
    elif host >= (2, 29) and image < (2, 33):
        yield Finding(
            "fail",
            f"The host's Neuron driver {driver} needs runtime 2.33 or later, and this image has {runtime}. On the "
            "host: apt-get install --allow-downgrades aws-neuronx-dkms=2.26.10.0, and reboot. Or build the image "
            "with --build-arg NEURON_RUNTIME=2.33.",
        )
    elif host < (2, 27) and image >= (2, 32):
        yield Finding("fail", f"The runtime {runtime} needs a newer driver than {driver}. Upgrade aws-neuronx-dkms.")
    elif (host, image) in _RELEASED_TOGETHER:
        yield Finding("ok", f"AWS released driver {driver} together with runtime {runtime}.")
    else:
        slower = " That runtime may also lack asynchronous execution, which AWS values at 12%." * (image >= (2, 33))
        yield Finding(
            "warn",
            f"Driver {driver} with runtime {runtime} is untested for training: no SDK with a training image had both. "
            f"SDK 2.28 had driver 2.26 and runtime 2.30.{slower}",
        )


def _efa(job: Job, _: Platform) -> Iterator[Finding]:
    if _on_trainium(job) and job.layout.nodes > 1:
        missing = "Trainium nodes talk over EFA, but no EFA device is mounted. Add --device /dev/infiniband."
        yield Finding("ok", "EFA devices are mounted.") if has_efa() else Finding("warn", missing)
    elif job.layout.device == "cuda" and job.layout.nodes > 1:
        yield _nccl_network()


def _nccl_network() -> Finding:
    if os.environ.get("NCCL_NET", "").lower() == "socket":
        return Finding("ok", "NCCL_NET chooses TCP between the nodes.")
    if not has_rdma():
        return Finding(
            "warn",
            "No EFA or InfiniBand device is mounted, so the GPUs of different nodes talk over TCP, and two nodes may "
            "be slower than one. Add --device /dev/infiniband, or set NCCL_NET=Socket to accept that.",
        )
    if not has_efa():
        return Finding("ok", "InfiniBand devices are mounted.")
    if plugin := nccl.efa_plugin(os.environ):
        return Finding("ok", f"EFA devices are mounted, and NCCL has {plugin}.")
    return Finding(
        "fail",
        "EFA devices are mounted, but NCCL will not find aws-ofi-nccl, and would use TCP, on which two nodes may be "
        "slower than one. Build the image on a base that has that plugin, such as AWS's deep-learning-containers/base, "
        "or name it in NCCL_NET_PLUGIN. To use TCP on purpose, set NCCL_NET=Socket.",
    )


def _compiler(job: Job, _: Platform) -> Iterator[Finding]:
    if job.layout.device != "neuron" and job.config.train.compile:
        found = any(map(shutil.which, (os.environ.get("CXX", "g++"), "clang++")))
        missing = "train.compile needs a C++ compiler. Install g++, or set train.compile=false."
        yield Finding("ok", "torch.compile has a C++ compiler.") if found else Finding("fail", missing)


def _shared_memory(job: Job, _: Platform) -> Iterator[Finding]:
    if job.layout.device != "cpu" and job.layout.procs_per_node > 1 and SHARED_MEMORY.exists():
        size = shutil.disk_usage(SHARED_MEMORY).total
        text = f"{SHARED_MEMORY} has {size / 2**30:.2f} GiB."
        yield Finding("ok", text) if size >= 2**30 else Finding("warn", f"{text} Add --shm-size 16g to docker run.")


def _open_files(job: Job, _: Platform) -> Iterator[Finding]:
    """The entrypoint raises its own limit as far as the hard one."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    needed = 65535 if _on_trainium(job) and job.layout.nodes > 1 else 512 + 8 * job.layout.world_size
    if 0 <= limit < needed:
        yield Finding("warn", f"Only {limit} files can be open, of {needed} needed. Add --ulimit nofile=65535:65535.")
    else:
        yield Finding("ok", "The limit is high enough.")


def _graph_size(job: Job, _: Platform) -> Iterator[Finding]:
    if job.layout.device == "neuron":
        yield Finding("ok" if graph_size.should_compile(job) else "warn", graph_size.describe(job))


def _written_folders(job: Job) -> dict[str, str]:
    config, folders = job.config, {}
    if job.precompiling or job.layout.device == "neuron" or config.train.compile:
        folders["precompile.cache"] = config.precompile.cache
    if not job.precompiling:
        folders["run.dir"] = config.run.dir
        if not config.checkpoint.dir.startswith(f"{config.run.dir}/"):
            folders["checkpoint.dir"] = config.checkpoint.dir
    return folders


def _nearest_existing(url: str) -> Path:
    return next(path for path in (Path(url), *Path(url).parents) if os.path.exists(path))  # noqa: PTH110


def _folders(job: Job, platform: Platform) -> Iterator[Finding]:
    for key, url in _written_folders(job).items():
        if url.startswith("s3://"):
            open_folder(url)  # Refuses a bucket that does not exist.
            continue
        existing, kept = _nearest_existing(url), any(map(Path(url).is_relative_to, platform.kept_dirs))
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            yield Finding(
                "fail", f"{key} is {url}, but {existing} is not a folder that user {os.getuid()} can write to."
            )
        elif in_container(os.environ) and not kept and existing.stat().st_dev == Path("/").stat().st_dev:
            yield Finding("warn", f"{key} ({url}) is not on a mount, so it will be lost with this container.")
        else:
            yield Finding("ok", f"{key} ({url}) can be written.")


def _disk(job: Job, _: Platform) -> Iterator[Finding]:
    settings = job.config.checkpoint
    if job.precompiling or settings.dir.startswith("s3://"):
        return
    free, one = shutil.disk_usage(_nearest_existing(settings.dir)).free, 12 * job.shape.parameter_count
    # The oldest goes only after the newest is whole.
    still_to_come = max(1, (settings.keep or 1) + 1 - len(open_folder(settings.dir).folders()))
    needed = still_to_come * one
    text = f"{settings.dir} has {free / 1e9:,.1f} GB free, and checkpoints will take {needed / 1e9:,.1f} GB more."
    if free >= needed:
        yield Finding("ok", text)
    else:
        yield Finding("warn", f"{text} Use a larger disk or s3://, or lower checkpoint.keep.")


def _data(job: Job, _: Platform) -> Iterator[Finding]:
    data = job.config.data
    if job.precompiling:
        return
    if not data.path:
        raise InputError("data.path is not set. Give it token files, such as those that `trainer prepare` writes.")
    paths = (*data.path, *data.val_path)
    for path in paths:
        if path.startswith("s3://"):
            yield Finding("ok", f"{path} holds {sum(find_in_s3(path)[1].values()) / 1e9:,.2f} GB of token files.")
    if not any(map(needs_staging, paths)):
        corpus = Corpus(job.config, job.shape.vocab_size)
        for source in (samples.source for samples in corpus.training):
            yield Finding("ok", f"{source.name} has {source.length:,} tokens, within the model's vocabulary.")
        if job.config.model.init_from and (mismatch := corpus.tokenizer_mismatch(job.shape.bos_token_id)):
            yield Finding("warn", mismatch)


def _tokenizer(job: Job, _: Platform) -> Iterator[Finding]:
    data = job.config.data
    if not data.tokenizer:
        return
    tokenizer = load_tokenizer(data.tokenizer)
    if tokenizer.vocab_size > job.shape.vocab_size:
        sizes = f"{tokenizer.vocab_size:,} tokens, and the model only {job.shape.vocab_size:,}"
        yield Finding("fail", f"data.tokenizer has {sizes}. Set model.overrides.vocab_size={tokenizer.vocab_size}.")
        return
    if any(map(needs_staging, (*data.path, *data.val_path))):
        yield Finding("ok", f"{data.tokenizer} fits the model. A run compares it with the data, once that is fetched.")
        return
    Corpus(job.config, tokenizer.vocab_size).require_made_with(tokenizer)
    yield Finding("ok", f"{data.tokenizer} fits the data and the model.")


def _sharing(job: Job, _: Platform) -> Iterator[Finding]:
    """One host can only judge by the kind of file system. At a start, the nodes prove it to each other."""
    url = job.config.checkpoint.dir
    if job.layout.nodes == 1 or url.startswith("s3://") or not MOUNTS.exists():
        return
    mounts = dict(line.replace("\\040", "\0").split()[1:3] for line in MOUNTS.read_text().splitlines())
    path = _nearest_existing(url).resolve()
    kind = next(mounts[name] for part in (path, *path.parents) if (name := str(part).replace(" ", "\0")) in mounts)
    text = f"checkpoint.dir is on {kind}."
    fix = "All nodes must share it: use FSx, EFS or s3://."
    yield Finding("ok", text) if kind.startswith(_NETWORK_FILE_SYSTEMS) else Finding("warn", f"{text} {fix}")


def _s3(job: Job, _: Platform) -> Iterator[Finding]:
    for key, url in _written_folders(job).items():
        if url.startswith("s3://"):
            probe = f".doctor-{uuid.uuid4().hex}"
            try:
                (folder := open_folder(url)).write(probe, b"probe")
                folder.read(probe), folder.files(), folder.delete(probe)
            except OSError as error:
                rights = "s3:ListBucket, GetObject, PutObject and DeleteObject"
                yield Finding("fail", f"{key} ({url}) cannot be used. Allow {rights}. S3 said: {error}")
            else:
                yield Finding("ok", f"{key} ({url}) can be listed, read, written and deleted from.")


def _compile_cache(job: Job, _: Platform) -> Iterator[Finding]:
    for fine, text in precompile.assess_cache(job):
        yield Finding("ok" if fine else "warn", text)


QUICK: dict[str, Check] = {
    "driver": _driver,
    "EFA": _efa,
    "compiler": _compiler,
    "shared memory": _shared_memory,
    "open files": _open_files,
    "graph size": _graph_size,
    "data": _data,
    "folders": _folders,
    "disk": _disk,
}
THOROUGH: dict[str, Check] = {"tokenizer": _tokenizer, "sharing": _sharing, "S3": _s3, "compile cache": _compile_cache}
