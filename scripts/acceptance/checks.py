"""The rows of the acceptance script's table."""

import functools
import json
import math
import os
import re
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from acceptance.host import PipelineRun, SmallRun, as_qwen, backend_on, recipe_layout
from acceptance.runs import CheckFailed, Runs, require
from entrypoint.host.devices import Devices
from trainer.config.sources import find_config, from_file, is_experimental
from trainer.job.device_kinds import device_kind

NAN_STEP, STOPPED_STEP, LAST_STEP = 2, 4, 9  # Of the small run.
TIMED_STEPS = 8
_ON_CPU = ["parallel.device=cpu", "parallel.instance_type=null"]
_NAN = {"nan_at": {"step": NAN_STEP}}


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[], str]
    needs_device: bool = False  # With a stand-in for the device, its success shows nothing.
    advisory: bool = False  # Its failure is reported, and fails nothing.


class Acceptance:
    def __init__(self, folder: Path, host: Devices, settings: list[str]) -> None:
        self.host, self.settings = host, settings
        self.runs, self.small = Runs(folder), SmallRun.on(host)
        self.on_neuron = backend_on(host) == "neuron"
        self.on_torch_neuron = host.kind == "neuron" and not self.on_neuron
        self.precompiled: set[Path] = set()

    def checks(self, recipes: list[str]) -> list[Check]:
        checks = self._kernel_checks()
        no_cache = self.host.kind == "hpu"  # We keep none of its compiler's.
        checks += [
            Check("precompile", self.precompile, needs_device=self.on_neuron, advisory=no_cache),
            Check("stop inside a step", self.stop),
            Check("resume", self.resume),
            Check("a NaN step, and good ones after it", self.nan_step),
            Check("no compile after precompile", self.no_new_graphs, needs_device=self.on_neuron, advisory=no_cache),
            Check("losses against the CPU", self.losses),
        ]
        if device_kind(self.host.kind).has_document_mask:
            checks.append(Check("a masked run against the CPU", self.masked_run))
        if not self.on_torch_neuron and (pipeline := PipelineRun.on(self.host)):
            for name, virtual_stages in (("a pipeline", 1), ("an interleaved pipeline", 2)):
                checks.append(
                    Check(f"{name} against the CPU", functools.partial(self.pipeline, pipeline, virtual_stages))
                )
        checks.append(Check("a Qwen with padded heads against the CPU", self.qwen))
        checks.append(Check("Muon against the CPU", self.muon))
        for recipe in sorted(recipes, key=is_experimental):  # Those come last: a failed compile can lock the cache.
            speed, tracing = (functools.partial(check, recipe) for check in (self.speed, self.tracing))
            checks.append(Check(f"speed of {recipe}", speed, needs_device=True, advisory=is_experimental(recipe)))
            # In a pipeline, the device's time would include its waits for other ranks.
            if self.on_neuron and all(setting.key != "parallel.pp" for setting in from_file(find_config(recipe))):
                checks.append(Check(f"tracing of {recipe}", tracing, needs_device=True, advisory=True))
        if self.on_neuron:
            direct = functools.partial(self.speed_without_subgraphs, recipes[0])
            checks.append(Check("speed with train.subgraphs=false", direct, needs_device=True, advisory=True))
        return checks + [Check("no operation falls back to the CPU", self.no_fallback)] * self.on_torch_neuron

    def run_check(self, check: Check) -> tuple[str, str]:
        """Runs the check. Returns its verdict, and what it found."""
        try:
            detail = check.run()
        except CheckFailed as failure:
            return "warn" if check.advisory else "FAIL", " ".join(str(failure).split())
        if check.needs_device and self.host.count is None:
            return "n/a", f"on a stand-in: {detail}"
        return "pass", detail

    def _kernel_checks(self) -> list[Check]:
        if self.host.kind == "hpu":
            return []
        masked = functools.partial(self.flash_kernel, "--masked")
        windowed = functools.partial(masked, "--window=100")
        checks = [
            Check("flash kernel against the CPU", self.flash_kernel, needs_device=True),
            Check("flash kernel with the document mask", masked, needs_device=True),
            Check("flash kernel with a sliding window", windowed, needs_device=True),
        ]
        if self.host.lnc > 1:  # A logical core shares the heads out between its physical ones.
            odd = functools.partial(masked, "--heads=3", "--kv-heads=1")
            checks.append(Check("flash kernel with an odd number of heads", odd, needs_device=True, advisory=True))
        return checks

    def flash_kernel(self, *options: str) -> str:
        script = Path(__file__).with_name("flash.py")
        command = [
            sys.executable,
            "-P",
            script,
            backend_on(self.host),
            self.host.kind,
            f"--lnc={self.host.lnc}",
            *options,
        ]
        # As in a run, so that TorchNeuron does not quietly compute on the CPU.
        variables = {"NEURON_RT_NUM_CORES": "1", **device_kind(self.host.kind).variables}
        result = subprocess.run(command, env=variables | os.environ, capture_output=True, text=True)
        printed = re.findall(r"^error (\S+)$", result.stdout, re.MULTILINE)
        require(printed, result.stderr[-300:])
        error = float(printed[0])
        require(error < 0.02, f"relative error {error:.4f}")
        return f"output and gradients within {error:.4f}"

    def precompile(self) -> str:
        self.runs.finish(self.runs.start("small", *self.small.on_device, "mode=precompile"), 0)
        self.precompiled = self._compiled_graphs()
        require(self.precompiled, f"{self.runs.cache} holds no graph")
        return f"{len(self.precompiled)} graphs in the cache"

    def stop(self) -> str:
        mark = self.runs.folder / "inside-a-step"
        hold = {"step": STOPPED_STEP, "mark": str(mark)}
        process = self.runs.start("small", *self.small.on_device, hold_inside=hold, **_NAN)
        while process.poll() is None and not mark.exists():
            time.sleep(0.01)
        process.send_signal(signal.SIGTERM)
        signalled_at = time.monotonic()
        self.runs.finish(process, 75)
        saved = [save["step"] for save in self.runs.saves("small")]
        require(saved == [STOPPED_STEP - 1], f"a stop in step {STOPPED_STEP} saved the steps {saved}")
        return f"saved step {saved[0]}, and exited {time.monotonic() - signalled_at:.1f} s after SIGTERM"

    def resume(self) -> str:
        rest = [f"train.stop_after_steps={LAST_STEP - STOPPED_STEP + 1}", f"eval.every_steps={LAST_STEP}"]
        self.runs.finish(self.runs.start("small", *self.small.on_device, *rest), 0)
        steps = [record["step"] for record in self.runs.metrics("small")]
        require(steps == list(range(1, LAST_STEP + 1)), f"the run has the steps {steps}")
        return "each step once"

    def nan_step(self) -> str:
        records = self.runs.metrics("small")
        skipped = [record["step"] for record in records if record.get("skipped")]
        require(len(records) > NAN_STEP and skipped == [NAN_STEP], f"of {len(records)} steps, it skipped {skipped}")
        return f"only step {NAN_STEP} was skipped"

    def no_new_graphs(self) -> str:
        require(self.precompiled and len(self.runs.metrics("small")) == LAST_STEP, "an earlier check failed")
        new = self._compiled_graphs() - self.precompiled
        require(not new, f"training compiled {len(new)} graphs")
        return "none"

    def no_fallback(self) -> str:
        require(self.runs.metrics("small"), "an earlier check failed")
        found = re.findall(r"fell back to the CPU, which is slow: (.*)\.", self.runs.log.read_text())
        require(not found, ", ".join(sorted(set(found))))
        return "none"

    def losses(self) -> str:
        records = self.runs.metrics("small")
        require(records, "an earlier check failed")
        on_cpu = [*_ON_CPU, f"train.stop_after_steps={len(records)}"]
        self.runs.finish(self.runs.start("cpu", *self.small.shared, *on_cpu, **_NAN), 0)
        pairs = [(ours["loss"], right["loss"]) for ours, right in zip(records, self.runs.metrics("cpu"), strict=True)]
        require(all((ours is None) == (right is None) for ours, right in pairs), "they skipped different steps")
        gap = max(abs(ours - right) for ours, right in pairs if ours is not None)
        require(gap < 0.05, f"bf16 differs from fp32 by {gap:.4f}")
        return f"bf16 within {gap:.4f} of fp32"

    def masked_run(self) -> str:
        """Shows that the masked kernel also works inside the compiled model."""
        masked = ["data.document_mask=true", "train.stop_after_steps=3", f"data.path={self.runs.write_documents()}"]
        self.runs.finish(self.runs.start("masked", *self.small.on_device, *masked), 0)
        self.runs.finish(self.runs.start("masked-cpu", *self.small.shared, *masked, *_ON_CPU), 0)
        return self._follows("masked", "masked-cpu")

    def pipeline(self, run: PipelineRun, virtual_stages: int) -> str:
        name = f"pipeline-{virtual_stages}"
        self.runs.finish(self.runs.start(name, *run.on_device, f"parallel.virtual_stages={virtual_stages}"), 0)
        if not self.runs.metrics("pipeline-cpu"):
            self.runs.finish(self.runs.start("pipeline-cpu", *run.shared, *_ON_CPU), 0)
        return self._follows(name, "pipeline-cpu")

    def qwen(self) -> str:
        """Runs as a pipeline where the host can, so that the tied embedding has two copies."""
        pipeline = None if self.on_torch_neuron else PipelineRun.on(self.host)
        run = pipeline or self.small
        layers = [] if pipeline else ["model.overrides.num_hidden_layers=2"]
        settings = [*as_qwen(self.host), *layers, "train.stop_after_steps=3"]
        self.runs.finish(self.runs.start("qwen", *run.on_device, *settings), 0)
        self.runs.finish(self.runs.start("qwen-cpu", *run.shared, *settings, *_ON_CPU), 0)
        return self._follows("qwen", "qwen-cpu")

    def muon(self) -> str:
        """The learning rate is high, so that a wrong update would show in the next steps."""
        settings = ["optim.name=muon", "optim.lr=5e-3", "optim.warmup_steps=0", "train.stop_after_steps=5"]
        self.runs.finish(self.runs.start("muon", *self.small.on_device, *settings), 0)
        self.runs.finish(self.runs.start("muon-cpu", *self.small.shared, *settings, *_ON_CPU), 0)
        return self._follows("muon", "muon-cpu")

    def _follows(self, run: str, reference: str) -> str:
        # A wrong mask, or a stage that gets zeros, changes the first losses little, and the gradient's norm a lot.
        pairs = zip(self.runs.metrics(run), self.runs.metrics(reference), strict=True)
        keys = ("loss", "grad_norm", "val_loss")
        gap = max(abs((ours[key] or 0) / right[key] - 1) for ours, right in pairs for key in keys if key in right)
        require(gap < 0.03, f"a loss or a gradient norm differs by {gap:.1%}")
        return f"losses and gradient norms within {gap:.1%}"

    def speed_without_subgraphs(self, recipe: str) -> str:
        """Neuron's compiler may split or fuse a graph differently where it holds calls."""
        return f"{recipe}: {self.speed(recipe, subgraphs=False)}"

    def speed(self, recipe: str, subgraphs: bool = True) -> str:
        settings = [f"--config={recipe}", "data.path=builtin:pydoc", f"train.max_steps={TIMED_STEPS}"]
        settings += [f"optim.warmup_steps={TIMED_STEPS}", "optim.lr=1e-4", "optim.min_lr=0"]
        # With no instance type, the plan counts this host's devices.
        settings += ["parallel.instance_type=null", *recipe_layout(self.host, recipe)]
        settings += [f"precompile.cache={self.runs.kept_cache}", *self.settings]
        # Every number of ranks divides this batch, and the plan tells how many there are.
        plan = self.runs.plan(*settings, f"train.global_batch_size={math.factorial(8)}")
        # AWS's published run has 32 micro-batches a step. FSDP gains nothing from so many.
        micro_batches = 2 if self.host.count is None else 32 if self.on_neuron else 8
        micro_batches *= plan["layout"]["pp"]
        batch = micro_batches * plan["config"]["train.micro_batch_size"] * plan["layout"]["dp"]
        settings += [f"train.global_batch_size={batch}", f"precompile.before_training={self.on_neuron}"]
        run = Path(recipe).name
        probes = {}
        if not subgraphs:
            run += "-without-subgraphs"
            settings.append("train.subgraphs=false")
        elif self.on_neuron:
            probes["time_tracing"] = {"step": TIMED_STEPS, "out": str(self._times(recipe))}
        self.runs.finish(self.runs.start(run, *settings, **probes), 0)
        records = self.runs.metrics(run)
        losses, guessing = [record["loss"] for record in records], math.log(plan["model"]["vocab_size"])
        require(all(losses) and abs(losses[0] - guessing) < 3 and losses[-1] < losses[0], f"the losses are {losses}")
        steady = records[2:-1]
        figures = [f"{statistics.median(record['tokens_per_s'] for record in steady):,.0f} tokens/s"]
        if "mfu" in steady[0]:
            figures.append(f"{statistics.median(record['mfu'] for record in steady):.1%} MFU")
        return ", ".join([*figures, f"saved in {self.runs.saves(run)[-1]['seconds']:.0f} s"])

    def tracing(self, recipe: str) -> str:
        require(self._times(recipe).exists(), "the recipe did not run")
        times = [json.loads(line) for line in self._times(recipe).read_text().splitlines()]
        host, device = (statistics.median(one[key] for one in times) for key in ("host_s", "device_s"))
        found = f"a micro-batch takes the host {host:.3f} s, and the device {device:.3f} s"
        advice = "so the host sets the pace. Try train.recompute=none, or a larger train.micro_batch_size"
        require(host <= device or self.host.count is None, f"{found}, {advice}")
        return found

    def _times(self, recipe: str) -> Path:
        return self.runs.folder / f"{Path(recipe).name}-times.jsonl"

    def _compiled_graphs(self) -> set[Path]:
        native = "neff/**/*.neff" if self.on_torch_neuron else "inductor/fxgraph/*/*"
        return set(self.runs.cache.glob("*/*/model.done" if self.on_neuron else native))
