"""Programs that were written against release 0.1.0. They use its module paths and names on purpose."""

import importlib
import re
import subprocess
import sys
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch

from tests.support.command import ROOT
from tests.support.in_process import QuietLink, job_for, single_rank
from tests.support.small import assert_same_curve, metrics
from trainer.compat.moved import MODULES


def test_a_loop_of_its_own_gets_the_losses_of_the_command(small_config, unbroken):
    from trainer.metrics import Metrics
    from trainer.module import Pretraining
    from trainer.progress import Progress

    from trainer.data.batches import TrainingBatches
    from trainer.data.corpus import Corpus
    from trainer.model.weights import SeededWeights

    records, progress = [], Progress()

    class Log(pl.Callback):
        def on_train_batch_end(self, trainer, module, outputs, *_):
            log.add(outputs["update"], settle=False, evaluate=lambda: {"mine": outputs["update"].step})

    with single_rank(job := job_for(small_config)) as backend:
        backend.build()
        backend.load_state({"weight": SeededWeights(job.shape, 0)}, 0)
        assert backend.hosts.size == 1 and backend.new_total().item() == 0
        log = Metrics(backend, progress, records.append)
        batches = TrainingBatches(Corpus(job.config, job.shape.vocab_size).read, 0, 4, 8, 2, 0, 1)
        Pretraining(backend, 0, lambda: None).fit(batches, Log())
    assert [record["loss"] for record in records] == [record["loss"] for record in metrics(unbroken)[:4]]
    assert [record["mine"] for record in records] == [1, 2, 3, 4] and progress.updates == 4


def test_a_subclass_or_a_mixin_that_overrides_old_names_is_still_called(small_config, unbroken):
    from trainer.run import train

    from trainer.backends.native.backend import NativeBackend

    calls = []

    class Mixin:
        def adopt_state(self, updates):
            calls.append("adopt_state")
            super().adopt_state(updates)

    class Mine(Mixin, NativeBackend):
        def judge(self, *arguments):
            calls.append("judge")
            return super().judge(*arguments)

    job = job_for(small_config, "run.dir=run", "train.stop_after_steps=2")
    with single_rank(job, Mine) as backend:
        train(backend, QuietLink())
    assert calls == ["adopt_state", "judge", "judge"]
    assert_same_curve("run", unbroken, tolerance=0, steps=2)


def test_layers_of_its_own_build_the_model(small_config):
    from trainer.backends.native.layers import NativeLayers

    from trainer.model.llama import Llama
    from trainer.model.partition import Partition

    native, cheap = NativeLayers(Partition(job_for(small_config).shape)), []

    class Mine:
        def call_cheap(self, function, *inputs):
            cheap.append(function)
            return function(*inputs)

        def __getattr__(self, name):
            return getattr(native, name) if name != "recompute_activation" else object.__getattribute__(self, name)

    model = Llama(layers=Mine()).to_empty(device="cpu")
    model.set_positions(4, torch.device("cpu"))
    model(*torch.zeros(2, 1, 4, dtype=torch.long))
    assert len(cheap) == 2


def test_a_patch_through_an_old_path_takes_effect_and_is_undone():
    from trainer.runs import lease

    before = lease.EXPIRY_S
    with mock.patch("trainer.checkpoint.lease.EXPIRY_S", 1):
        assert lease.EXPIRY_S == 1
    assert before == lease.EXPIRY_S
    with pytest.MonkeyPatch.context() as patch:
        for seconds in (1, 2):
            patch.setattr("trainer.checkpoint.lease.EXPIRY_S", seconds)
            assert seconds == lease.EXPIRY_S
    assert before == lease.EXPIRY_S


@pytest.mark.parametrize("name", ["trainer", "trainer.storage", "trainer.data.corpus"])
def test_a_function_that_uses_a_module_can_be_sent_to_a_ray_worker(name):
    from ray import cloudpickle

    module = importlib.import_module(name)
    assert cloudpickle.loads(cloudpickle.dumps(lambda: module))() is module


def test_old_paths_work_in_a_new_process_and_need_torch_no_more_than_they_did():
    code = """
import pickle, sys, trainer.layout
from trainer import console
from trainer.storage import *
from entrypoint import devices
assert open_folder and console.say and devices.Devices("cpu") and "torch" not in sys.modules
assert pickle.loads(b"ctrainer.layout\\nLayout\\n.") is trainer.layout.Layout is trainer.job.layout.Layout
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_name_that_never_existed_is_still_an_error():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("trainer.never")
    with pytest.raises(AttributeError):
        importlib.import_module("trainer.hosts").never  # noqa: B018


def test_the_product_itself_uses_no_old_path():
    old = re.compile(rf"^\s*(from|import) ({'|'.join(map(re.escape, MODULES))})\s", re.MULTILINE)
    sources = [path for folder in ("trainer", "entrypoint", "scripts") for path in (ROOT / folder).rglob("*.py")]
    assert len(sources) > 100 and [path for path in sources if old.search(path.read_text())] == []
