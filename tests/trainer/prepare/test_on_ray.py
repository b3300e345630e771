"""`prepare` on a real Ray cluster of a head and two workers. The reference is a local `prepare`."""

import collections
import re
import threading
from pathlib import Path

import pytest

from tests.support.command import Started, trainer
from tests.support.ray_cluster import RayCluster
from tests.support.s3 import error
from tests.support.s3_outputs import assert_same_groups, assert_same_source, documents, json_lines, stream_of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("chat_tokenizer")]


def host_of(request):
    return re.search(r"Credential=(\w+)", request.environ["HTTP_AUTHORIZATION"])[1]


def test_workers_do_the_work_through_a_lost_node_and_a_killed_driver(s3):
    """One test has all cases, because a cluster is slow to start."""
    pytest.importorskip("ray")
    with RayCluster(["first", "second"]) as cluster:
        on_ray = cluster.environment | {"AWS_ACCESS_KEY_ID": "driver"}
        check_special_tokens_stay_text(s3, on_ray)
        check_a_file_that_only_the_driver_has(s3, on_ray)
        check_a_broken_record_and_a_killed_driver(s3, on_ray)
        check_a_lost_node(s3, on_ray, cluster)


def check_special_tokens_stay_text(s3, on_ray):
    Path("small.jsonl").write_bytes(json_lines(documents(20)))
    command = ["prepare", "small.jsonl", "--tokenizer=base"]
    trainer(*command, "--out=small")
    trainer(*command, "--out=small-by-ray", env=on_ray)
    assert stream_of("small-by-ray") == stream_of("small")
    assert "This host reads" not in trainer(*command, f"--out={s3.url}/small", env=on_ray)
    assert_same_source(f"{s3.url}/small", "small")


def check_a_file_that_only_the_driver_has(s3, on_ray):
    chats = ({"question": "Say it.", "answer": each["text"], "lang": each["lang"]} for each in documents(2000))
    Path("chat.jsonl").write_bytes(json_lines(chats))
    own_file = "/proc/self/cwd/chat.jsonl"  # The workers have another working folder.
    command = ["prepare", own_file, "--tokenizer=base", "--chat-template=turns.jinja", "--split-by=lang"]
    trainer(*command, "--out=chats")
    assert "This host reads 1 input file" in trainer(*command, f"--out={s3.url}/chats", env=on_ray)
    assert_same_groups(f"{s3.url}/chats", "chats")


def check_a_broken_record_and_a_killed_driver(s3, on_ray):
    s3.put("broken.jsonl", json_lines(documents(600, repeats=100)) + b"{broken\n")
    command = ["prepare", f"{s3.url}/broken.jsonl", "--tokenizer=bytes"]
    output = trainer(*command, f"--out={s3.url}/mended", env=on_ray, status=2)
    assert "broken.jsonl, line 601: not valid JSON" in output and "Traceback" not in output

    joining, killed = threading.Event(), threading.Event()

    def hold_the_index(request):
        if request.name == "PutObject" and request.environ["PATH_INFO"].endswith(".idx"):
            joining.set()
            killed.wait()
            return error(400, "Planted")
        return None

    s3.answers = hold_the_index
    driver = Started([*command, "--skip-broken", f"--out={s3.url}/mended"], on_ray)
    try:
        driver.wait_for(joining.is_set)
    finally:
        driver.kill()
        killed.set()
    s3.answers = lambda request: None
    assert "1 of 1 file" in trainer(*command, "--skip-broken", f"--out={s3.url}/mended", env=on_ray)
    trainer(*command, "--skip-broken", "--out=mended")
    assert_same_source(f"{s3.url}/mended", "mended")


def check_a_lost_node(s3, on_ray, cluster):
    """The node is killed while it reads the one large file."""
    s3.put("in/large.jsonl", json_lines(documents(4000, "large", repeats=100)))
    for number in range(6):
        s3.put(f"in/small-{number}.jsonl", json_lines(documents(100, str(number))))
    command = ["prepare", f"{s3.url}/in", "--tokenizer=bytes", "--text-key=text"]
    trainer(*command, "--out=all")
    hosts = collections.defaultdict(set)
    lost = []

    def kill_the_reader(request):
        path = request.environ["PATH_INFO"]
        if request.name == "GetObject" and "/in/" in path:
            hosts["read"].add(host_of(request))
            first_byte = int(re.search(r"\d+", request.environ["HTTP_RANGE"])[0])
            if first_byte > 20_000_000 and not lost:
                lost.append(host_of(request))
                cluster.kill(lost[0])
        if request.name in ("PutObject", "UploadPart") and re.search(r"/\.spills/|/tokens-", path):
            hosts["wrote"].add(host_of(request))

    s3.answers = kill_the_reader
    assert "on 2 cores of the Ray cluster" in trainer(*command, f"--out={s3.url}/all", env=on_ray)
    s3.answers = lambda request: None
    assert lost and hosts["read"] == set(cluster.workers)
    assert hosts["wrote"] and "driver" not in hosts["wrote"]
    assert_same_source(f"{s3.url}/all", "all")
    assert not s3.uploads()
