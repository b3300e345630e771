import json
import re
from pathlib import Path

import pytest

from entrypoint.cli import main
from tests.support import faults


@pytest.fixture
def status(capsys):
    def status(run="run"):
        capsys.readouterr()
        assert main(["status", run]) == 0
        return dict(re.split(r"  +", line) for line in capsys.readouterr().out.splitlines())

    return status


def test_a_run_is_followed_from_running_through_stopped_to_finished(train, status, monkeypatch):
    seen = []
    faults.nan_loss([2], patch=monkeypatch.setattr)
    faults.before_step(lambda step, *_: step == 3 and seen.append(status()), monkeypatch.setattr)
    train("train.stop_after_steps=5")
    assert (seen[0]["State"], seen[0]["Step"], seen[0]["Last good checkpoint"]) == ("running", "2 of 12", "none")
    stopped = status()
    assert (stopped["State"], stopped["Tokens"], stopped["Restarts"]) == ("stopped", "640", "0")
    assert stopped["Last good checkpoint"].endswith("step-00000005") and "Time left" in stopped

    events = [json.loads(line) for line in Path("run/events.jsonl").read_text().splitlines()]
    Path("run/events.jsonl").write_text(
        "".join(json.dumps(item | {"time": item["time"] - 7200}) + "\n" for item in events)
    )
    train()
    finished = status()
    assert (finished["State"], finished["Restarts"], finished["Skipped steps"]) == (
        "finished",
        "1",
        "1, the last at step 2",
    )
    assert finished["Time lost"].startswith("2:00:")
    page = Path(finished["Report"]).read_text()
    assert page.count("<svg") == page.count('class="restart"') == 5 and not re.search("<script|http|src=", page)


def test_a_run_is_read_from_s3_and_its_name_stays_text(train, status, s3):
    train("run.dir=<b>&", f"checkpoint.dir={s3.url}/run")
    found = status(f"{s3.url}/run")
    assert (found["State"], found["Step"]) == ("finished", "12 of 12")
    assert "<b>" not in Path(found["Report"]).read_text()
    assert main(["status", "nowhere"]) == 2
