"""From the command line, the environment and the devices to a job."""

import argparse
import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from entrypoint import aws_flags
from entrypoint.host.devices import Devices, assume
from entrypoint.platforms.base import Platform
from entrypoint.platforms.deadline import with_deadline
from entrypoint.stacks import choose_backend, stack_of
from trainer.checkpoint.locate import newest_manifest, saved_model
from trainer.checkpoint.manifest import MANIFEST
from trainer.checkpoint.optimizer_check import warn_of_muon_on_other_weights
from trainer.config import sources
from trainer.config.callback_entries import CALLBACKS, CLASS_PATH
from trainer.config.catalog import BUILT_IN
from trainer.config.lengths import LENGTH_KEYS, MAX_TOKENS, with_one_length
from trainer.config.load import changed_settings, load_config, same_path
from trainer.config.phases import naming_the_phase, phases_from, sources_of
from trainer.config.recipe_rates import is_recipe, suiting_the_job
from trainer.config.schema import Config, ParallelConfig
from trainer.config.validate import check_config, check_stop_at
from trainer.errors import InputError, OutageError
from trainer.job import Job
from trainer.job.deadline import seconds_left
from trainer.job.layout import derive_layout
from trainer.model.hf_config import resolve_shape, resolve_shape_offline
from trainer.model.peft_files import holds_adapter
from trainer.model.shape import ModelShape
from trainer.model_tokenizer.vocabulary import grows_by_itself, with_datas_vocabulary
from trainer.plan.finished import find_finished
from trainer.runs.folder import CONFIG, read_saved_config
from trainer.storage import hub
from trainer.storage.folder import LocalFolder
from trainer.storage.paths import expand_home
from trainer.util import console


def resolve_config(
    named: str | None,
    arguments: Sequence[str],
    platform: Platform,
    flags: Mapping[str, str] | None = None,
    *,
    excuses_a_finished_run: bool = False,
    checks_stop_at: bool = True,
) -> Config:
    """Merges the file, the platform's settings, variables and arguments. `flags` are those of AWS's samples.

    With `excuses_a_finished_run`, a `run.stop_at` that has passed is refused only if the run has steps left.
    Without `checks_stop_at`, it is the caller that refuses such a time.
    """
    name = named or os.environ.get("TRAINER_CONFIG") or platform.config
    path = sources.find_config(name) if name else None
    of_file = sources.from_file(path) if path else []
    of_environment = [*platform.settings, *sources.from_environment(os.environ)]
    of_arguments = sources.from_arguments(arguments)
    beside_the_file = of_environment + of_arguments
    names_a_model = any(setting.key.startswith("model") for setting in beside_the_file)
    if not (path or flags or names_a_model):
        raise InputError(
            f"No config was given. Pass --config a YAML file, or one of these recipes:\n{sources.describe_recipes()}"
        )

    def load(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> Config:
        """Loads the config with a sample's defaults beneath the file, and its given flags above the variables."""
        of_sample = sources.from_mapping(defaults, "the sample's flags")
        of_flags = sources.from_mapping(given, "the sample's flags")
        later = [*of_environment, *of_flags, *of_arguments]
        kept = suiting_the_job(of_file, later) if path and is_recipe(path) else of_file
        settings = [*platform.defaults, *of_sample, *kept, *later]
        return load_config(path.stem if path else "default", with_one_length(settings), platform.runs_dir)

    config = _load_with_flags(load, flags, platform, beside_config=bool(path)) if flags else load({}, {})
    sets_a_length = any(setting.key in LENGTH_KEYS for setting in beside_the_file)
    if path and is_recipe(path) and not (flags or sets_a_length):
        budget = _budget_of_the_run(config)
        config = load({}, {MAX_TOKENS: budget}) if budget else config
    check_config(config)
    warn_of_muon_on_other_weights(config)
    is_excused = excuses_a_finished_run and seconds_left(config) <= 0 and find_finished(config)
    if checks_stop_at and not is_excused:
        check_stop_at(config)
    if path and config.train.callbacks and not any(setting.key == CALLBACKS for setting in beside_the_file):
        _refuse_a_checkpoints_callbacks(path, config)
    lists_of_stages = [setting for setting in of_file + beside_the_file if setting.key == "stages" and setting.value]
    if len(lists_of_stages) > 1:
        console.warn(
            "stages is set more than once, and the last list replaces the others. To add a stage, list them all."
        )
    return with_deadline(config, platform)


def _budget_of_the_run(config: Config) -> str | None:
    """Returns the `train.max_tokens` of the run in `run.dir`. That keeps replacing its recipe's length."""
    with contextlib.suppress(InputError, OSError):  # The start says what is wrong with the folder.
        saved = read_saved_config(LocalFolder(config.run.dir))
        return saved["train"].get("max_tokens") if saved else None
    return None


def _refuse_a_checkpoints_callbacks(path: Path, config: Config) -> None:
    """Callbacks are code, and a checkpoint may be a stranger's. So only the user's own settings can name them."""
    if path.name == CONFIG and (path.parent / MANIFEST).exists():
        named = ", ".join(entry[CLASS_PATH] for entry in config.train.callbacks)
        raise InputError(
            f"{path} belongs to a checkpoint, and names code to import: {named}. If you trust that code, set "
            f"{CALLBACKS} yourself. To go on without it, add '{CALLBACKS}=[]'."
        )


def _load_with_flags(
    load: Callable[..., Config], flags: Mapping[str, str], platform: Platform, beside_config: bool
) -> Config:
    """Loads the config under a sample's flags. The sample's defaults apply only where there is no config file."""
    translation = aws_flags.translate(flags)
    defaults = {} if beside_config else translation.defaults
    given = {key: value for key, value in translation.given.items() if key != "optim.betas"}
    config = load(defaults, given)
    if translation.betas:
        given["optim.betas"] = [translation.betas.get(place, beta) for place, beta in enumerate(config.optim.betas)]

    has_pipeline = config.parallel.pp > 1
    names_micro_batches = "--num_microbatches" in flags
    if names_micro_batches and not has_pipeline:
        console.note("--num_microbatches is not needed: there is no pipeline, so it has no effect.")
    if translation.accumulation:  # Only main.py has it, and the global batch follows from it.
        samples_per_pass = config.train.micro_batch_size
        if has_pipeline and (names_micro_batches or not beside_config):
            # Its --train_batch_size is then what a pipeline cuts into micro-batches.
            values = given if "train.micro_batch_size" in given else defaults
            if "train.micro_batch_size" in values:
                values["train.micro_batch_size"] = translation.cut(values["train.micro_batch_size"])
            samples_per_pass = load(defaults, given).train.micro_batch_size * translation.micro_batches
        names_the_batch = "--grad_accum_usteps" in flags or (has_pipeline and names_micro_batches)
        if names_the_batch or not beside_config:
            values = given if names_the_batch else defaults
            dp = _expected_dp(config.parallel, platform)
            values["train.global_batch_size"] = dp * samples_per_pass * translation.accumulation

    config = load(defaults, given)
    for notice in translation.notices:
        console.note(notice)
    console.note(f"These flags equal the config:\n{yaml.safe_dump(changed_settings(config), sort_keys=False)}")
    return config


def _expected_dp(parallel: ParallelConfig, platform: Platform) -> int:
    """Returns how many data-parallel ranks the job will have, before its devices have been looked at."""
    nodes = parallel.nodes or platform.nodes or 1
    procs_per_node = parallel.procs_per_node or platform.procs_per_node or assume(parallel, os.environ).count or 1
    return max(1, nodes * procs_per_node // (parallel.tp * parallel.pp * parallel.cp))


def in_ray_cluster(environment: Mapping[str, str]) -> bool:
    return bool(environment.get("RAY_ADDRESS") or environment.get("RAY_JOB_CONFIG_JSON_ENV_VAR"))


def launcher(config: Config, platform: Platform, environment: Mapping[str, str]) -> str:
    """Returns what starts the ranks: ray or torchrun."""
    chosen = config.precompile.launcher if config.mode == "precompile" else config.mode
    # Where the platform starts an entrypoint for each rank or node, each would start a whole Ray job.
    one_of_many = platform.local_rank is not None or (platform.nodes or 1) > 1
    if chosen == "ray" and one_of_many:
        raise InputError(f"mode is ray, but {platform.name} starts this command several times. Use mode=torchrun.")
    if chosen == "auto":
        return "ray" if in_ray_cluster(environment) and not one_of_many else "torchrun"
    return chosen


def shape_of(config: Config) -> ModelShape:
    """Reads the model's shape. A resume takes it from the checkpoint where it would need the hub, or a lost file."""
    model = config.model
    key = "model.init_from" if model.init_from else "model.config"
    name = model.init_from or str(model.config)
    path = expand_home(name)
    at_hand = name in BUILT_IN or path.is_file() or _holds_a_whole_model(path)
    saved = None if at_hand else newest_manifest(config)
    if saved and same_path(name, saved.config.get(key)) and saved.config.get("model.overrides") == model.overrides:
        return saved.first_shape
    return resolve_shape(model, hub.cache_in(config.data.cache), saved_model(model.init_from))


def _holds_a_whole_model(folder: Path) -> bool:
    return (folder / "config.json").exists() and not holds_adapter(folder)


def shape_offline(config: Config, options: argparse.Namespace) -> ModelShape | None:
    """Reads the shape with no network, for a job that runs elsewhere. Returns None if its files are not here."""
    model = config.model
    settings = sources.from_environment(os.environ) + sources.from_arguments(options.settings)
    overridden = {setting.key for setting in settings}
    if options.aws_flags:
        overridden.update(aws_flags.translate(options.aws_flags).given)
    if model.init_from and "model.init_from" in overridden and "model.config" not in overridden:
        model = replace(model, config=None)  # The file's model.config was not written for these weights.
    saved = None if str(model.init_from).startswith("s3://") else saved_model(model.init_from)
    if saved:
        return resolve_shape(model, saved=saved)
    return resolve_shape_offline(model, hub.cache_in(config.data.cache))


def steps_done(config: Config) -> int:
    """Returns how far a run with several phases has come. Those that are over need neither their data nor a layout."""
    saved = None
    if config.stages:
        with contextlib.suppress(OSError):  # The ranks wait for an outage.
            saved = newest_manifest(config)
    return saved.step if saved else 0


def _grown_for_the_data(config: Config, shape: ModelShape, offline: bool) -> ModelShape:
    """Foresees the vocabulary that the ranks will give the model. With `offline`, it looks only at this machine."""
    if not grows_by_itself(config):
        return shape

    def in_reach(name: str) -> bool:
        return not (offline and (name.startswith("s3://") or hub.is_hub_id(name)))

    saved = None
    with contextlib.suppress(OSError, InputError):  # The ranks wait for an outage, and report the rest.
        if in_reach(config.checkpoint.dir) and in_reach(config.checkpoint.resume):
            saved = newest_manifest(config)
    named = config.data.tokenizer
    with contextlib.suppress(OSError, OutageError):
        paths = filter(in_reach, sources_of(config))
        return with_datas_vocabulary(shape, saved, paths, named if named and in_reach(named) else None)
    return shape


def make_job(
    config: Config, shape: ModelShape, platform: Platform, devices: Devices, after_step: int = 0, offline: bool = False
) -> Job:
    """Lays a config out on the devices, and checks every phase that goes beyond `after_step`."""
    stored_vocab_size = shape.vocab_size
    shape = _grown_for_the_data(config, shape, offline)
    parallel = config.parallel
    nodes = _agreed("parallel.nodes", parallel.nodes, platform.nodes, platform) or 1
    procs = _agreed("parallel.procs_per_node", parallel.procs_per_node, platform.procs_per_node, platform)
    procs = procs or devices.count or 1
    if devices.count and procs > devices.count:
        raise InputError(
            f"parallel.procs_per_node is {procs}, but this host offers {devices.count} {devices.kind} ranks. "
            f"Use at most {devices.count}."
        )
    if platform.node_rank is not None and platform.node_rank >= nodes:
        raise InputError(f"This is node {platform.node_rank}, counted from 0, but parallel.nodes is {nodes}.")
    backend = choose_backend(parallel.backend, devices.kind, devices.chip)
    first = phases_from(config, after_step + 1)[0]
    with naming_the_phase(first.after_step):
        layout = derive_layout(
            first.config,
            shape,
            device=devices.kind,
            nodes=nodes,
            procs_per_node=procs,
            chip=devices.chip,
            lnc=devices.lnc,
            backend=backend,
        )
    decided: dict[str, Any] = {
        "mode": "torchrun" if config.mode == "auto" else config.mode,
        "checkpoint.grace_s": config.checkpoint.grace_s or platform.grace_s,
    }
    decided |= stack_of(layout).check(config, layout)
    has_grown = shape.vocab_size > stored_vocab_size
    job = Job(config.updated(decided), shape, layout, steps_done=after_step, has_grown=has_grown)
    job.check_workloads()
    return job


def _agreed(key: str, configured: int | None, given: int | None, platform: Platform) -> int | None:
    """Returns a size that the config or the platform gives. If both do, they must agree."""
    if configured and given and configured != given:
        raise InputError(f"{key} is {configured}, but {platform.name} says that it is {given}. Use {given}, or null.")
    return configured or given
