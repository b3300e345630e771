from pathlib import Path

import pytest

from entrypoint.platforms.base import Platform
from entrypoint.resolve import resolve_config
from trainer.config import sources
from trainer.config.load import load_config, to_yaml, with_default_min_lr
from trainer.errors import InputError


def from_text(text, encoding="utf-8"):
    Path("mine.yaml").write_bytes(text.encode(encoding))
    return load_config("mine", sources.from_file(Path("mine.yaml")))


def by_file(key, value):
    section, leaf = key.split(".")
    return from_text(f"{section}:\n  {leaf}: {value}\n")


def by_argument(key, value):
    return load_config("mine", sources.from_arguments([f"{key}={value}"]))


def by_variable(key, value):
    return load_config("mine", sources.from_environment({f"TRAINER_{key.upper().replace('.', '__')}": value}))


every_source = pytest.mark.parametrize("give", [by_file, by_argument, by_variable])


@every_source
@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("optim.lr", "3e-4", 0.0003),
        ("train.max_steps", "1e4", 10000),
        ("train.max_steps", "10_000", 10000),
        ("run.seed", "0123", 123),
        ("run.seed", "9007199254740993", 9007199254740993),
        ("model.config", "0123", "0123"),
        ("model.config", "no", "no"),
        ("model.config", "1e3", "1e3"),
        ("train.compile", "True", True),
        ("train.compile", "no", False),
        ("train.recompute", "none", "none"),
        ("train.recompute", "Full", "full"),
        ("checkpoint.keep", "null", None),
        ("optim.betas", "[0.8, 9e-1]", [0.8, 0.9]),
        ("optim.betas", "0.8,0.9", [0.8, 0.9]),
        ("data.path", "/a b,c", ["/a b,c"]),
        ("data.path", "[/a, /007]", ["/a", "/007"]),
    ],
)
def test_a_value_is_read_by_its_keys_type(give, key, text, value):
    found = give(key, text).flat()[key]
    assert (found, type(found)) == (value, type(value))


@every_source
@pytest.mark.parametrize(
    ("key", "text", "message"),
    [
        ("optim.lr", "3e-4x", r"optim.lr .*'3e-4x'.*a number"),
        ("optim.lr", "nan", r"optim.lr .*'nan'"),
        ("optim.lr", "-1", r"optim.lr .*-1.*at least 0"),
        ("train.max_steps", "1.5", r"train.max_steps .*'1.5'.*whole number"),
        ("train.compile", "maybe", r"train.compile .*true or false"),
        ("optim.schedule", "cosin", r"optim.schedule .*'cosin'.*Did you mean cosine\?"),
        ("optim.betas", "[0.9]", r"optim.betas .*list of 2"),
        ("optim.lrr", "1", r"optim.lrr .*'1'.*Did you mean optim.lr\?"),
        ("train.steps", "8", r"Did you mean train.max_steps\?"),
        ("optim.warmup", "8", r"Did you mean optim.warmup_steps\?"),
        ("data.sequence_length", "8", r"Did you mean data.seq_len\?"),
        ("train.seq_len", "8", r"Did you mean data.seq_len\?"),
        ("run.dir", "s3://bucket/run", "checkpoint.dir"),
        ("checkpoint.dir", "s3:///", "no S3 address"),
        ("checkpoint.dir", "gs://bucket/run", "gs:// is not supported"),
    ],
)
def test_a_bad_value_is_refused_by_name(give, key, text, message):
    with pytest.raises(InputError, match=message):
        give(key, text)


def test_later_sources_win(monkeypatch):
    Path("mine.yaml").write_text("model: {config: tiny}\ntrain: {max_steps: 1}\nrun: {seed: 1}\noptim: {lr: 1, eps: 1}")
    platform = Platform("test", settings=sources.from_arguments(["run.seed=2", "optim.lr=2", "optim.eps=2"]))
    for name, value in {"CONFIG": "mine.yaml", "OPTIM__LR": "3", "OPTIM__EPS": "3", "MODE": "torchrun"}.items():
        monkeypatch.setenv(f"TRAINER_{name}", value)
    config = resolve_config(None, ["optim.eps=4"], platform)
    assert (config.train.max_steps, config.run.seed, config.optim.lr, config.optim.eps) == (1, 2, 3, 4)
    assert (config.mode, config.optim.weight_decay) == ("torchrun", 0.1)


def test_kubernetes_service_variables_are_left_alone():
    names = ["TRAINER_PORT", "TRAINER_SERVICE_HOST", "TRAINER_PORT_80_TCP_ADDR", "TRAINER_MODE_PORT"]
    assert sources.from_environment(dict.fromkeys(names, "tcp://10.0.0.1:80")) == []


def test_derived_defaults(tmp_path):
    config = from_text("optim: {lr: 0.5}")
    assert with_default_min_lr(config).optim.min_lr == 0.05
    assert config.run.dir == f"{tmp_path}/runs/mine"
    assert config.checkpoint.dir == f"{tmp_path}/runs/mine/checkpoints"
    assert config.precompile.cache == f"{tmp_path}/runs/compile-cache"


def test_interpolation(monkeypatch, tmp_path):
    monkeypatch.setenv("DISK", "/disk")
    text = "run:\n  seed: 7\ndata:\n  path: ${oc.env:DISK}/${run.seed}\ncheckpoint:\n  dir: ${run.dir}/c"
    config = from_text(text)
    assert (config.data.path, config.checkpoint.dir) == (("/disk/7",), f"{tmp_path}/runs/mine/c")


@pytest.mark.parametrize(
    "value",
    [
        *("${oc.env:HF_TOKEN}", "${oc.env:AWS_SECRET_ACCESS_KEY}", "${oc.env:PGPASSWORD}", "${eval:1}", "${nothing}"),
        *("${oc.env:${run.dir}}", r"\\${oc.env:HF_TOKEN}", "${${${a}}:HF_TOKEN}", "${oc.env:X,'${oc.env:HF_TOKEN}'}"),
        *("${", "s3://id:hunter2/more@bucket", "s3://bucket/x?token=hunter2"),
    ],
)
def test_unsafe_or_broken_interpolation_is_refused(value, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    with pytest.raises(InputError, match="model.config") as refusal:
        by_argument("model.config", value)
    assert "hunter2" not in str(refusal.value)


def test_a_secret_under_an_unknown_key_is_not_shown():
    with pytest.raises(InputError, match="hf_token") as refusal:
        by_argument("hf_token", "hunter2")
    assert "hunter2" not in str(refusal.value)


def test_overrides_merge_and_can_be_dropped():
    first = sources.from_arguments(["model.overrides={hidden_size: 8, vocab_size: 9}", "model.overrides.vocab_size=10"])
    assert load_config("x", first).model.overrides == {"hidden_size": "8", "vocab_size": "10"}
    assert load_config("x", first + sources.from_arguments(["model.overrides=null"])).model.overrides == {}


def test_the_saved_config_loads_as_the_same_config():
    settings = [
        "model.config=no",
        r"run.dir=/a: b #\${x}/é\\\${y}",
        "optim.lr=1e-7",
        "data.path=[/a, /b]",
        "checkpoint.keep=",
    ]
    config = load_config("x", sources.from_arguments([*settings, "model.overrides.vocab_size=9"]))
    assert "${x}" in config.run.dir
    assert from_text(to_yaml(config)) == config


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_file_is_read_however_it_was_saved(encoding):
    text = "# Größe\noptim:\n  lr: 1e-2\n"
    assert from_text(text.replace("\n", "\r\n"), encoding) == from_text(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optim:\n  lr: 1\noptim:\n  eps: 1", "line 3.*optim is given twice"),
        ("optim:\n\tlr: 1", "line 2.*tabs"),
        ("- a", "must hold sections"),
        ("optim: 3", "optim .* must hold keys"),
        ("optimizer:\n  lr: 1", r"Did you mean optim"),
        ("mode: !!python/object/apply:os.getpid []", "not valid YAML"),
    ],
)
def test_a_malformed_file_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        from_text(text)
