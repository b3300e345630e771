import os
import subprocess
import sys

from entrypoint.launch import environment
from entrypoint.platforms.base import Platform
from tests.support.in_process import job_for


def variables(user):
    return environment.rank_environment(job_for("tiny", "parallel.procs_per_node=4"), Platform("test"), user)


def test_cpu_ranks_share_the_cores_unless_the_user_says_otherwise(monkeypatch):
    monkeypatch.setattr(environment, "usable_cores", lambda: 9)
    assert variables({})["OMP_NUM_THREADS"] == "2"
    assert variables({"OMP_NUM_THREADS": "5"})["OMP_NUM_THREADS"] == "5"


def test_a_cpu_rank_keeps_the_memory_that_it_has_freed():
    def resident_mb_after_freeing_200(added):
        code = "import psutil; len(b'x' * 200 * 2**20); print(psutil.Process().memory_info().rss >> 20)"
        return int(subprocess.check_output([sys.executable, "-c", code], env=os.environ | added))

    assert resident_mb_after_freeing_200(variables({})) > 200 > resident_mb_after_freeing_200({})
