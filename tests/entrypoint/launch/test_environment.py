from entrypoint.launch import environment
from entrypoint.platforms.base import Platform
from tests.support.in_process import job_for


def test_cpu_ranks_share_the_cores_and_keep_their_memory_unless_the_user_says_otherwise(monkeypatch):
    monkeypatch.setattr(environment, "usable_cores", lambda: 9)
    job = job_for("tiny", "parallel.procs_per_node=4")
    ours = environment.rank_environment(job, Platform("test"), {})
    assert ours["OMP_NUM_THREADS"] == "2"
    assert int(ours["MALLOC_MMAP_THRESHOLD_"]) >= 2**30 <= int(ours["MALLOC_TRIM_THRESHOLD_"])
    assert environment.rank_environment(job, Platform("test"), {"OMP_NUM_THREADS": "5"})["OMP_NUM_THREADS"] == "5"
