"""The manual, and what the package promises."""

import math
import os
import re
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support.command import BIN, ROOT, Started, trainer
from tests.support.small import metrics

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def run_commands(pages, starting):
    """Runs those of the pages' shell commands that start so, and returns them."""
    blocks = [block for page in pages for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)]
    commands = [line for line in "".join(blocks).replace("\\\n", "").splitlines() if line.startswith(starting)]
    script = "\n".join(commands).replace("$(scripts/image push)", "registry/image")
    Started(["-ec", script], env={"PATH": f"{BIN}:{os.environ['PATH']}"}, program=["bash"]).expect(0)
    return commands


@pytest.mark.slow
def test_the_readmes_commands_run(forked):
    Path("docs").symlink_to(ROOT / "docs")
    run_commands(PAGES[:1], "trainer ")
    assert Path("runs/model/config.json").exists() and Path("job.json").stat().st_size


@pytest.mark.heavy
def test_the_manuals_plans_and_launch_files_are_made():
    Path("deploy").symlink_to(ROOT / "deploy")
    commands = run_commands(PAGES[1:], ("trainer plan", "trainer render"))
    rendered = {command.split()[2] for command in commands if command.startswith("trainer render")}
    assert rendered == {"docker", "kuberay", "sagemaker", "slurm"}


@pytest.mark.slow
def test_the_demo_learns(tmp_path, forked):
    output = Started([f"run.dir={tmp_path}/run"], program=[ROOT / "scripts/demo"]).expect(0)
    assert "warning" not in output
    assert metrics()[0]["loss"] == pytest.approx(math.log(258), abs=0.2) and metrics()[-1]["loss"] < 2.6


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


@pytest.mark.slow
def test_the_python_example_gives_the_loss_of_the_next_step(forked):
    Path("docs").symlink_to(ROOT / "docs")
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    printed = Started(["-c", example], program=[sys.executable]).expect(0).split()[-1]
    trainer("--config=run/config.yaml", "train.stop_after_steps=1")
    assert float(printed) == pytest.approx(metrics()[2]["loss"], abs=1e-4)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_files_and_names_that_a_page_cites_exist(page):
    cited = re.findall(r"(?:`([\w.]+)` in )?`((?:trainer|entrypoint|tests|scripts)/[\w./-]*)`", page.read_text())
    for name, path in cited:
        assert (ROOT / path).exists(), path
        assert not name or all(re.search(rf"\b{part}\b", (ROOT / path).read_text()) for part in name.split(".")), name


def test_the_config_reference_is_current():
    printed = Started([ROOT / "scripts/config-reference", "--print"], program=[sys.executable]).expect(0)
    assert printed == (ROOT / "docs/config-reference.md").read_text()


def test_the_wheel_gets_every_package():
    found = {str(path.parent.relative_to(ROOT)).replace("/", ".") for path in ROOT.glob("[et]*/**/__init__.py")}
    ours = {name for name in found if not name.startswith("tests")}
    assert ours | {"trainer_recipes"} == set(PROJECT["tool"]["setuptools"]["packages"])


def test_the_command_and_the_image_give_the_version():
    version = PROJECT["project"]["version"]
    assert trainer("--version") == f"trainer {version}\n"
    assert f'org.opencontainers.image.version="{version}"' in (ROOT / "Dockerfile").read_text()
