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


def with_sbatch(render, options, *arguments, status=0):
    Path("site.yaml").write_text(f"sbatch: {{{options}}}")
    return render("slurm", "--config=llama3.1-8b-trn1", "--image=i", "--patch=site.yaml", *arguments, status=status)


def test_the_patchs_nodes_count_for_the_devices_and_for_the_estimate(render):
    with_sbatch(render, "comment: a", "--max-hours=1", "parallel.nodes=4")
    warnings = render.warnings
    script = with_sbatch(render, "nodes: 4", "--max-hours=1")
    assert "/dev/infiniband" in script and "parallel.replace_timeout_s" in script
    assert render.warnings == warnings and "it will take" in warnings


@pytest.mark.parametrize(
    ("signal", "status"), [("B:USR1@300", 2), ("RB:USR1", 2), ("USR2@300", 2), ("KILL", 2), ("R:SIGTERM@90", 0)]
)
def test_only_a_signal_on_which_the_run_saves_is_taken(render, signal, status):
    script = with_sbatch(render, f"signal: '{signal}'", status=status)
    assert "error: sbatch's signal" in render.warnings if status else f"--signal={signal}" in script


def test_with_no_requeue_nothing_requeues_or_promises_to(render):
    script = with_sbatch(render, "no-requeue: true", "--max-hours=1")
    assert "#SBATCH --no-requeue" in script and "--requeue" not in script and "scontrol" not in script
    assert "submit the script again" in render.warnings and "requeues itself" not in render.warnings


def test_no_is_a_value_where_an_option_takes_one(render):
    script = with_sbatch(render, "account: no, kill-on-invalid-dep: yes, qos: false, hold: no")
    assert "--account=no\n" in script and "--kill-on-invalid-dep=yes\n" in script
    assert not re.search("--qos|--hold", script) and "qos is false" in render.warnings


def test_aliases_and_pyxis_options_are_taken_and_an_unknown_option_draws_a_warning(render):
    script = with_sbatch(render, "tasks-per-node: 1, container-save: /a.sqsh")
    assert script.count("tasks-per-node=1") == 1 and "--container-save=/a.sqsh" in script
    assert "not known" not in render.warnings
    assert "--acount=lab" in with_sbatch(render, "acount: lab") and "Did you mean account" in render.warnings
