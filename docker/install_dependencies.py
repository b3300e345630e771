"""Installs the trainer's dependencies into the image, without moving what the base's Neuron stack was built on."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
from pathlib import Path

PROTECTED = re.compile(r"torch|torch-xla|numpy|protobuf|nki|.*neuron.*")
# These move to our pins even where the base has them.
ALWAYS_PINNED = {
    "setuptools",  # The base's torchmetrics needs one that still has pkg_resources.
    "pyarrow",  # From 26 it refuses numpy 1, which a base may have.
    *("tensorboard", "tensorboard-data-server"),  # The base's cannot stand beside MLflow.
    *("aiohttp", "yarl", "cachetools", "google-auth"),  # The base's are too old for Ray and MLflow.
}
EXTRAS = ["ray"]
AWS_CLI = "awscli==1.46.3"
CA_BUNDLE = Path("/run/secrets/ca-bundle")


def installed() -> dict[str, str]:
    # The first on the path is the one that gets imported.
    found = reversed(list(importlib.metadata.distributions()))
    return {re.sub(r"[-_.]+", "-", package.name).lower(): package.version for package in found}


def pip_install(python: str, *arguments: str) -> None:
    subprocess.run(
        [python, "-m", "pip", "install", "--no-cache-dir", "--find-links=/run/wheels", *arguments], check=True
    )


def install_torch(index: str) -> None:
    """Installs the pinned version from another index. The later steps then keep it, as they would a base's own."""
    pins = Path("requirements/default.txt").read_text().splitlines()
    pip_install(sys.executable, f"--index-url={index}", next(pin for pin in pins if pin.startswith("torch==")))
    importlib.invalidate_caches()


def install_packages() -> None:
    before = installed()
    protected = {name: version for name, version in before.items() if PROTECTED.fullmatch(name)}
    pins = Path("requirements", "neuron-like.txt" if "torch-xla" in before else "default.txt").read_text().splitlines()
    # The base keeps what it has, and whatever is added is pinned.
    constraints = [pin for pin in pins if pin.partition("==")[0] not in before.keys() - ALWAYS_PINNED]
    constraints += [f"{name}=={version}" for name, version in protected.items()]
    project = tomllib.loads(Path("pyproject.toml").read_text())
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as file:
        file.write("\n".join(constraints))
        file.flush()
        wanted = [*project["project"]["dependencies"], *project["build-system"]["requires"]]
        wanted += [package for extra in EXTRAS for package in project["project"]["optional-dependencies"][extra]]
        pip_install(sys.executable, f"--constraint={file.name}", *wanted)
    importlib.invalidate_caches()
    after = installed()
    if moved := [f"{name} {was} -> {after.get(name)}" for name, was in protected.items() if after.get(name) != was]:
        sys.exit(f"The install moved packages of the base image: {', '.join(moved)}")
    # Versions that install well together can still fail at import.
    modules = "ray.train.torch, pytorch_lightning, mlflow, tensorboard.summary.writer.record_writer"
    subprocess.run([sys.executable, "-c", f"import {modules}"], check=True)


def link_programs() -> None:
    """KubeRay skips the entrypoint, and may start a login shell, which resets PATH."""
    scripts = Path(sysconfig.get_path("scripts"))
    for name, target in {
        "python": Path(sys.executable),
        "ray": scripts / "ray",
        "trainer": scripts / "trainer",
    }.items():
        if not os.path.lexists(link := Path("/usr/local/bin", name)) and link != target:
            link.symlink_to(target)


def build_hostname_library() -> None:
    """For Neuron's collectives on SageMaker. A base with no compiler has no Neuron either, and NCCL has a variable."""
    if compiler := shutil.which("cc"):
        subprocess.run([compiler, "-shared", "-fPIC", "-O2", "-o", "libhostname.so", "hostname.c"], check=True)


def install_aws_cli() -> None:
    """Installs it in an environment of its own, because it pins botocore.

    It replaces the base's own: in SDK 2.28 that one fails at import, since a later step lowers botocore.
    """
    subprocess.run([sys.executable, "-m", "venv", "/opt/awscli"], check=True)
    pip_install("/opt/awscli/bin/python", AWS_CLI)
    for link in {Path("/usr/local/bin/aws"), Path(shutil.which("aws") or "/usr/local/bin/aws")}:
        link.unlink(missing_ok=True)
        link.symlink_to("/opt/awscli/bin/aws")
    subprocess.run(["aws", "--version"], check=True)


if __name__ == "__main__":
    if CA_BUNDLE.exists():
        os.environ["PIP_CERT"] = str(CA_BUNDLE)
    if index := os.environ.get("TORCH_INDEX_URL"):
        install_torch(index)
    install_packages()
    install_aws_cli()
    link_programs()
    build_hostname_library()
