import json
import re
from pathlib import Path

import pytest

from tests.support.launch_files import AWKWARD, NOTE_A_SAVE, TEXT, TRN1, fake_program, run_script


@pytest.mark.parametrize(("status", "requeued"), [(75, True), (0, False), (2, False)])
def test_the_sbatch_script_requeues_a_saved_run_and_no_finished_or_refused_one(render, status, requeued):
    srun, _ = fake_program("srun", f"sys.exit({status})"), fake_program("scontrol")
    assert run_script(render("slurm", "--config=tiny", f"run.dir=/{AWKWARD}"), SLURM_JOB_ID="7").returncode == status
    assert f"run.dir=/{AWKWARD}" in srun()[0]
    assert Path("scontrol.calls").exists() == requeued


def test_pyxis_is_told_to_mount_the_gpus_and_their_libraries(render):
    script = render("slurm", "--config=llama3.1-8b-gpu", "--image=image.sqsh")
    fake_program(
        "srun", "import os; print(*(os.environ[f'NVIDIA_{n}'] for n in ('VISIBLE_DEVICES', 'DRIVER_CAPABILITIES')))"
    )
    assert run_script(script).stdout.split() == ["all", "compute,utility"]
    assert "NVIDIA" not in render("slurm", *TRN1)


def test_a_failure_is_requeued_until_the_run_gets_no_further(render):
    script, scontrol = render("slurm", "--config=tiny", "run.dir=run", "run.max_restarts=2"), fake_program("scontrol")
    requeues = []
    for then in ("", "", "", NOTE_A_SAVE):
        fake_program("srun", f"{then}sys.exit(137)")
        assert run_script(script, SLURM_JOB_ID="7").returncode == 137
        requeues.append(len(scontrol()))
    assert requeues == [1, 2, 2, 3]


def test_the_sites_options_and_variables_stay_text(render):
    Path("site.yaml").write_text(
        "sbatch: {account: 007, comment: a b, gpus-per-node: null, exclusive: No, contiguous: true, time: 1:30:00}\n"
        f"srun: {json.dumps([f'--comment={TEXT}', '--container-env=B'])}"
    )
    script = render("slurm", "--config=llama3.1-8b-gpu", "--image=i", "--patch=site.yaml", f"--env=A={TEXT}")
    directives = set(re.findall("#SBATCH (.*)", script))
    assert {"--account=007", '--comment="a b"', "--contiguous", "--time=1:30:00"} <= directives
    assert not re.search("--gpus|--exclusive", script)
    srun = fake_program("srun", "import os; print(os.environ['A'])")
    assert run_script(script).stdout == f"{TEXT}\n" and {f"--comment={TEXT}", "--container-env=A,B"} <= set(srun()[0])
