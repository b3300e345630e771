from dataclasses import replace
from pathlib import Path

import pytest

from entrypoint.host.devices import Devices
from entrypoint.planning.foresight import foreseen
from entrypoint.platforms.base import Platform
from entrypoint.stacks import precompile
from entrypoint.stacks.receipts import Receipt
from tests.neuron.simulation import simulated
from tests.support.examples import some_examples, write_examples
from tests.support.in_process import job_for
from tests.support.small import write_tokens
from trainer.errors import InputError, Status, TrainerError
from trainer.storage.folder import open_folder

pytestmark = pytest.mark.heavy


@pytest.fixture(params=["folder", "s3"])
def cache(request, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", simulated()["PATH"])
    return open_folder(f"{request.getfixturevalue('s3').url}/cache" if request.param == "s3" else tmp_path / "cache")


def job(cache, *settings):
    return job_for("llama3.1-8b-trn1", f"precompile.cache={cache}", *settings, devices=Devices("neuron", 32, "trn1"))


def graph(cache, name):
    return cache / "neuronxcc-2.23" / f"MODULE_{name}+abcd1234"


def add_graph(cache, name, *files):
    for file in ("model.hlo_module.pb", *files):
        graph(cache, name).write(file, b"")


def run(cache, *files):
    def launch(_trial, on_output):
        if files:
            add_graph(cache, "1", *files)
            on_output(f"Extracting graphs ({graph(cache, '1')}/model.hlo_module.pb)".encode())
        return Status.DONE

    return precompile.run(job(cache), Platform("test"), launch, stopping=lambda: False)


def test_the_receipt_says_whether_the_cache_fits_and_which_key_differs(cache, capsys):
    precompile.report_fit(job(cache))
    assert "nothing was precompiled" in capsys.readouterr().err
    run(cache, "model.done")
    precompile.report_fit(job(cache, "optim.lr=1e-2", "train.max_steps=5e4", "train.global_batch_size=64"))
    assert "fits this run" in capsys.readouterr().out
    precompile.report_fit(job(cache, "data.seq_len=4096"))
    assert capsys.readouterr().err.endswith("may compile: data.seq_len was 8192, is 4096.\n")
    graph(cache, "1").delete("model.done")
    precompile.report_fit(job(cache))
    assert "1 of its precompiled graphs are gone" in capsys.readouterr().err


@pytest.mark.parametrize("place", ["folder", "s3"])
def test_the_graphs_are_those_of_the_data(place, request):
    write_tokens("tokens/text", range(99))
    write_examples("tokens/chat", some_examples(9, seed=0))
    root = "tokens"
    if place == "s3":
        s3 = request.getfixturevalue("s3")
        root = f"{s3.url}/tokens"
        for path in Path("tokens").iterdir():
            s3.put(str(path), path.read_bytes())

    def graphs(*settings):
        return precompile.graph_settings(foreseen(job("cache", *settings), must_know=True))

    assert graphs(f"data.path={root}/chat") == graphs("data.document_mask=true")
    assert graphs(f"data.path={root}/text") == graphs("data.document_mask=false") != graphs("data.document_mask=true")
    later = f"stages=[{{after_step: 5, data.path: {Path.cwd() if place == 'folder' else s3.url}/tokens/chat}}]"
    assert graphs(f"data.path={root}/text", later)["what later stages set"] == ["data.document_mask=True"]


def test_trained_weights_need_the_data_or_a_word_on_the_mask():
    pretraining = job("cache", "data.path=absent")
    assert not foreseen(pretraining, must_know=True).config.data.document_mask
    with_weights = replace(pretraining, config=pretraining.config.updated({"model.init_from": "weights"}))
    with pytest.raises(InputError, match=r"set data\.document_mask=true for examples"):
        foreseen(with_weights, must_know=True)


def test_finding_no_graph_is_a_failure_even_beside_another_jobs_graphs(cache):
    add_graph(cache, "9", "model.done")
    with pytest.raises(TrainerError, match="found no graph"):
        run(cache)


def test_a_cached_failure_is_explained(cache, capsys):
    with pytest.raises(TrainerError, match="MODULE_1.*model.log.*--retry_failed_compilation"):
        run(cache, "model.log")
    precompile.report_fit(job(cache))
    assert "--retry_failed_compilation" in capsys.readouterr().err


def test_a_stale_lock_is_explained_instead_of_awaited(cache):
    add_graph(cache, "9", "model.hlo_module.pb.lock")
    for start in (lambda: run(cache, "model.done"), lambda: precompile.report_fit(job(cache))):
        with pytest.raises(TrainerError, match="clear-locks"):
            start()


def test_the_advised_flag_does_clear_a_cached_failure(cache, monkeypatch):
    add_graph(cache, "1", "model.log")
    monkeypatch.setenv("NEURON_CC_FLAGS", "--retry_failed_compilation")
    assert run(cache, "model.done") == Status.DONE and "model.log" not in graph(cache, "1").files()


@pytest.mark.parametrize(
    ("file", "traced"),
    [
        ("loop/train_step.py", True),
        ("model/llama.py", True),
        ("optim/clip.py", True),
        ("backends/base.py", True),
        ("backends/neuron/ops.py", True),
        ("loop/metrics.py", False),
    ],
)
def test_only_a_change_to_traced_code_means_that_the_cache_no_longer_fits(file, traced, monkeypatch):
    job, read = job_for("tiny"), Path.read_bytes
    before = precompile.graph_settings(job)
    monkeypatch.setattr(Path, "read_bytes", lambda path: read(path) + b"#" * path.match(f"trainer/{file}"))
    differences = Receipt(before, []).differences(precompile.graph_settings(job))
    assert [text.partition(" was")[0] for text in differences] == ["the trainer's code"] * traced
