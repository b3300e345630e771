"""Several ranks and nodes read their data in place."""

import collections
import shutil
import threading
from pathlib import Path

import pytest

from tests.support.command import ROOT, held_at, node_environments, reached, release
from tests.support.in_place import upload
from tests.support.s3 import error
from tests.support.small import assert_same_curve, learnable_tokens, metrics, saved_steps, write_tokens

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("forked")]


@pytest.fixture
def remote(s3, small_config):
    for path in Path(small_config).parent.glob("*.[bi][id][nx]"):
        s3.put(f"{path.stem}/{path.name}", path.read_bytes())
    return [f"data.path={s3.url}/train", f"data.val_path={s3.url}/val"]


def on_two_nodes(start, *settings, **options):
    return [start(*settings, env=place, **options) for place in node_environments(2)]


@pytest.mark.parametrize(("ranks", "layout"), [(3, "parallel.pp=3"), (4, "parallel.tp=2")])
def test_the_ranks_of_a_node_ask_once_for_each_sample(start, s3, train, ranks, layout):
    write_tokens("d/a", [number % 61 for number in range(16 * 500)])
    upload("d", s3.put)
    ranges = collections.Counter()
    s3.answers = lambda request: ranges.update([request.environ.get("HTTP_RANGE")])
    layers = "model.overrides.num_hidden_layers=3"
    start(f"data.path={s3.url}/d", layers, f"parallel.procs_per_node={ranks}", layout).expect(0)

    def length(text):
        first, last = map(int, text.removeprefix("bytes=").split("-"))
        return last + 1 - first

    of_samples = [count for text, count in ranges.items() if text and length(text) == 2 * 17]
    assert len(of_samples) == 12 * 8 and sum(of_samples) <= 1.1 * 12 * 8
    train("data.path=d", layers, "run.dir=local")
    assert_same_curve("run", "local")


def test_an_outage_is_not_taken_for_a_hang_and_does_not_hold_up_a_stop(start, s3, remote, unbroken):
    settings = [*remote, "run.hang_timeout_s=5"]
    nodes = on_two_nodes(start, *settings, faults=held_at(4) | {"short_read_ahead": {}})
    nodes[0].wait_for(reached(4))
    s3.fails = lambda method, path: True
    release()
    nodes[0].wait_for("for data from S3. S3 answered GetObject with 503")  # That takes twice the hang timeout.
    nodes[1].process.terminate()
    assert "No progress" not in "".join(node.expect(75) for node in nodes)
    assert saved_steps()[-1] == metrics()[-1]["step"]

    s3.fails = lambda method, path: False
    start(*settings).expect(0)
    assert_same_curve("run", unbroken, may_drop_evaluations=True)


@pytest.mark.parametrize("then", ["goes on", "is stopped"])
def test_a_restart_waits_for_its_data_and_uses_up_no_further_restart(start, s3, remote, unbroken, then):
    crash = {"short_read_ahead": {}, "crash_once_at": {"steps": [6]}}
    run = start(*remote, "run.max_restarts=1", faults=crash | held_at(6)).wait_for(reached(6))
    s3.fails = lambda method, path: True
    release()
    run.wait_for(lambda: run.output.count("The run goes on when S3 answers") >= 2)
    if then == "is stopped":
        run.process.terminate()
        assert "Traceback" not in run.expect(75)
        return
    s3.fails = lambda method, path: False
    run.expect(0)
    assert_same_curve("run", unbroken, tolerance=0)


def test_a_restart_waits_for_the_tokenizer_of_its_data_too(start, s3):
    shutil.copytree(ROOT / "tests/fixtures/token-parts/text", "prepared")
    upload("prepared", s3.put)
    settings = [f"data.path={s3.url}/prepared", "data.val_path=[]", "model.overrides.vocab_size=258"]
    run = start(*settings, "run.max_restarts=1", faults={"crash_once_at": {"steps": [6]}} | held_at(6))
    run.wait_for(reached(6))
    s3.fails = lambda method, path: "tokenizer" in path
    release()
    run.wait_for(".json. The run goes on when S3 answers")
    s3.fails = lambda method, path: False
    run.expect(0)


def test_a_stop_ends_a_rollback_that_s3_holds_up(start, s3):
    write_tokens("d/a", learnable_tokens(16 * 2000, seed=0))
    upload("d", s3.put)
    is_held_up = threading.Event()
    answers_again = threading.Event()

    def hang_after_the_decision(request):
        if request.name == "ListObjectsV2" and list(Path().rglob("rollback-*.json")):
            is_held_up.set()
            answers_again.wait()

    s3.answers = hang_after_the_decision
    settings = [f"data.path={s3.url}/d", "data.val_path=[]", "train.max_steps=90", "checkpoint.every_steps=10"]
    run = start(*settings, "train.on_spike=rollback", faults={"high_loss": {"steps": list(range(41, 56))}})
    try:
        run.wait_for(is_held_up.is_set).process.terminate()
        run.expect(75, timeout=55)  # The request itself would give up only after a minute.
    finally:
        answers_again.set()


def test_all_ranks_save_when_one_cannot_read_the_held_out_data(start, s3, remote):
    run = start(*remote, "parallel.procs_per_node=2", faults=held_at(5)).wait_for(reached(5))
    first_sample = "bytes=0-33"  # It is rank 0's.
    s3.answers = lambda request: (
        request.environ["PATH_INFO"].endswith("val.bin")
        and request.environ["HTTP_RANGE"] == first_sample
        and error(412, "PreconditionFailed")
    )
    release()
    assert "val.bin has changed while it was in use" in run.expect(2)
    assert saved_steps() == [4, 5]


def test_one_node_may_read_in_place_what_another_has_on_its_disk(start, remote, unbroken):
    places = node_environments(2)
    for node in [start(env=places[0]), start(*remote, env=places[1])]:
        node.expect(0)
    assert_same_curve("run", unbroken)
