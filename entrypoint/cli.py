"""The `trainer` command: parses the command line and turns errors into exit statuses."""

import argparse
import importlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from entrypoint import aws_flags
from trainer.errors import InputError, Status, TrainerError, hint
from trainer.storage.folder import S3Folder
from trainer.storage.paths import expand_home
from trainer.util import console

_COMMANDS_WITH_AWS_FLAGS = ("train", "plan", "doctor", "render", "tune", "sweep")
_EPILOG = """\
With no command, it trains. Any other program on PATH is run as given.
Exit status: 0 done; 75 saved for a signal or a deadline, run again; 2 bad config or input; 1 any other failure."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status. The arguments default to the process's own."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    console.guard_streams()
    if os.environ.get("HOME") == "/" and not os.access("/", os.W_OK):
        os.environ["HOME"] = tempfile.gettempdir()  # An arbitrary user id in a container has no home for caches.
    try:
        return _dispatch(arguments)
    except TrainerError as error:
        console.error(str(error))
        return error.status
    except OSError as error:
        console.error(str(error))
        return Status.FAILED
    except RecursionError:
        console.error("An input is nested too deeply to be read.")
        return Status.BAD_INPUT
    except KeyboardInterrupt:
        console.error("Interrupted.")
        return Status.FAILED


def _dispatch(arguments: list[str]) -> int:
    parser, commands = _parsers()
    if arguments[:1] in (["-h"], ["--help"], ["--version"]):
        parser.parse_args(arguments[:1])
    if not arguments or arguments[0].startswith("-") or "=" in arguments[0]:
        arguments.insert(0, "train")
    name = arguments[0]
    if name not in commands:
        program = shutil.which(name)
        if program:
            os.execv(program, arguments)
        raise InputError(
            f"{name!r} is neither a command nor a program on PATH.{hint(name, commands)} "
            "A config or recipe goes after --config."
        )
    flags: dict[str, str] = {}
    rest = arguments[1:]
    if name in _COMMANDS_WITH_AWS_FLAGS:
        flags, rest = aws_flags.split(rest)
    options = commands[name].parse_intermixed_args(rest, argparse.Namespace(aws_flags=flags))
    # Only this command is imported, so that none waits for another's packages.
    module = importlib.import_module(f"entrypoint.commands.{name.replace('-', '_')}")
    return module.run(options)


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """Returns the program's parser, and each command's under its name."""
    parser = _Parser(
        prog="trainer",
        description="Pretrain and fine-tune Llama, Qwen and Mistral on AWS Trainium, GPUs or CPUs.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    _add_config_options(add("train", "start a run, or continue it"))
    _add_plan_options(add("plan", "show what train would do; needs no device or data"))
    _add_tune_options(add("tune", "time the likely settings on this hardware, and print the fastest"))
    _add_sweep_options(add("sweep", "train each combination of some keys' values, and compare the runs"))
    _add_config_options(add("doctor", "check this host and this config"))
    _add_status_options(add("status", "show a run's progress and health, and write a page of plots"))
    _add_show_options(add("show", "print the samples that the model reads in a step"))
    _add_rollback_options(
        add("rollback", "make the next start go on from an earlier checkpoint, past the data in between")
    )
    _add_render_options(add("render", "print a launch file for this config"))
    stop = add("stop", "ask the trainers on this host, or in this container, to save and stop, and wait for them")
    stop.add_argument("--drain", action="store_true", help="a Ray job then resumes once this node has been replaced")
    await_nodes = add("await-nodes", "wait until a Ray cluster has this many workers")
    await_nodes.add_argument("nodes", type=int)
    _add_prepare_options(add("prepare", "turn text or conversations into token files"))
    _add_extend_tokenizer_options(add("extend-tokenizer", "learn more tokens from text, on top of a model's own"))
    _add_export_options(add("export", "write a run's checkpoint as a Hugging Face folder"))
    _add_eval_options(add("eval", "measure a model's loss on held-out data, and its scores on tasks"))
    _add_generate_options(add("generate", "sample text from a model"))
    return parser, dict(commands.choices)


def _folder_or_s3(text: str) -> Path | S3Folder:
    if re.match(r"s3://[^/]", text):
        return S3Folder(text)
    if text.startswith("s3:") or "://" in text:
        raise InputError(f"--out is {text}, but must be a folder, or an address of the form s3://BUCKET/PREFIX.")
    return _output_folder(text)


def _output_folder(text: str) -> Path:
    if text.startswith("s3:") or "://" in text:
        raise InputError(f"--out is {text}, but must be a folder. Upload it afterwards with aws s3 sync.")
    path = expand_home(text)
    if path.exists() and not path.is_dir():
        raise InputError(f"--out is {text}, which is a file. Name a folder.")
    return path


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"it is {text}, but must be 1 or more")
    return int(text)


def _add_plan_options(plan: argparse.ArgumentParser) -> None:
    _add_config_options(plan)
    plan.add_argument("--json", action="store_true")
    plan.add_argument("--check", action="store_true", help="exit 2 where the job should not fit")
    plan.add_argument("--mfu", type=float, help="share of the peak speed to assume; default: follows from the layout")
    plan.add_argument("--price", type=float, help="dollars for one node for an hour; default: EC2's, where known")


def _add_tune_options(tune: argparse.ArgumentParser) -> None:
    _add_config_options(tune)
    tune.add_argument("--minutes", type=float, default=60, help="the time budget; default: 60")
    tune.add_argument("--layouts", type=_positive, default=4, metavar="N", help="of plan's best, to try; default: 4")
    tune.add_argument("--fix", action="append", default=[], metavar="KEY", help="a key that keeps its value")
    tune.add_argument("--fresh", action="store_true", help="forget the earlier trials")


def _add_sweep_options(sweep: argparse.ArgumentParser) -> None:
    _add_config_options(sweep)
    _add_vary_option(sweep, required=True)


def _add_vary_option(command: argparse.ArgumentParser, required: bool) -> None:
    command.add_argument(
        "--vary",
        action="append",
        required=required,
        metavar="KEY=V1,V2,...",
        help="a key to sweep, such as optim.lr=1e-3,3e-3; repeat it for more keys",
    )


def _add_status_options(status: argparse.ArgumentParser) -> None:
    status.add_argument("run", metavar="RUN_DIR", help="a run or a sweep, or its checkpoint.dir")
    status.add_argument("others", nargs="*", default=[], metavar="RUN_DIR", help="more runs, to compare")
    status.add_argument("--out", metavar="FILE", help="default: status.html in the run's folder")
    status.add_argument("--json", action="store_true", help="print a list with an object for each run, or a sweep's")


def _add_rollback_options(rollback: argparse.ArgumentParser) -> None:
    rollback.add_argument("run", metavar="RUN_DIR", help="a run, or its checkpoint.dir")
    rollback.add_argument("--to", type=int, required=True, metavar="STEP", help="the step of that checkpoint")
    rollback.add_argument("--skip-steps", type=int, metavar="N", help="default: all that the run has made since")


def _add_export_options(export: argparse.ArgumentParser) -> None:
    export.add_argument("run", metavar="RUN_DIR", help="a run, its checkpoint.dir, or one checkpoint")
    export.add_argument("--out", required=True, metavar="DIR", type=_output_folder)
    export.add_argument("--dtype", choices=["fp32", "bf16"], default="fp32", help="default: fp32, as it is stored")
    export.add_argument("--best", action="store_true", help="the best checkpoint by checkpoint.keep_best, or val_loss")
    export.add_argument("--average-last", type=_positive, default=1, metavar="N", help="the mean of the newest N")
    export.add_argument("--tokenizer", help="default: the one that the run knows")
    export.add_argument("--adapter", action="store_true", help="LoRA: a PEFT adapter, in place of merged weights")
    _add_base_option(export)


def _add_eval_options(evaluate: argparse.ArgumentParser) -> None:
    _add_model_options(evaluate)
    evaluate.add_argument("--json", action="store_true")


def _add_generate_options(generate: argparse.ArgumentParser) -> None:
    _add_model_options(generate)
    generate.add_argument("--prompt", default="")
    generate.add_argument("--chat", action="store_true", help="answer the prompt, under the model's chat template")
    generate.add_argument("--max-tokens", type=int, default=100)
    generate.add_argument("--temperature", type=float, default=0.8, help="0 takes the likeliest token; default: 0.8")
    generate.add_argument("--seed", type=int, default=0)
    generate.add_argument("--tokenizer", help="default: the model's own")


def _add_model_options(command: argparse.ArgumentParser) -> None:
    """Adds what names a trained model, for `eval` and `generate`."""
    command.add_argument("run", metavar="RUN_DIR", help="a run, a checkpoint, a Hugging Face folder or a hub id")
    _add_config_options(command, default="the run's own settings")
    _add_base_option(command)


def _add_base_option(command: argparse.ArgumentParser) -> None:
    command.add_argument("--base", metavar="MODEL", help="LoRA: the frozen weights, where they have moved")


def _add_show_options(show: argparse.ArgumentParser) -> None:
    show.add_argument("run", metavar="RUN_DIR", help="a run, its checkpoint.dir, or one checkpoint")
    show.add_argument("settings", nargs="*", metavar="key=value", help="such as data.path=PATH, where that has moved")
    show.add_argument("--step", type=int, required=True)
    show.add_argument("--samples", type=_positive, metavar="N", help="only the first N; default: all")
    show.add_argument(
        "--discarded",
        action="count",
        default=0,
        help="show the step as it ran before a rollback; repeat it to go further back",
    )
    show.add_argument("--tokenizer", help="default: the data's or the run's; with none, it prints ids")
    show.add_argument("--json", action="store_true", help="a line for each sample")


def _add_config_options(command: argparse.ArgumentParser, default: str = "$TRAINER_CONFIG") -> None:
    command.add_argument("--config", metavar="FILE_OR_RECIPE", help=f"default: {default}")
    command.add_argument("settings", nargs="*", metavar="key=value", help="such as optim.lr=3e-4")


def _add_input_options(command: argparse.ArgumentParser) -> None:
    """Adds what names text and says how to read it, for `prepare` and `extend-tokenizer`."""
    formats = ["text", "json", "csv", "unquoted-tsv", "parquet", "arrow", "mds"]
    command.add_argument("inputs", nargs="+", metavar="INPUT", help="files, folders, patterns, s3://, hf://datasets/")
    command.add_argument(
        "--tokenizer", required=True, help="bytes, a tokenizer.json or .model, its folder, or a hub id"
    )
    command.add_argument("--split", metavar="NAME", help="a data set's split, A+B, or all; default: its training split")
    command.add_argument("--subset", metavar="NAME", help="a config in a data set's card; default: the card's own")
    command.add_argument("--text-key", help="read documents from this field; nested, as outer.inner; default: text")
    command.add_argument("--format", choices=formats, help="default: by each file's name")
    command.add_argument("--chat", action="store_true", help="read conversations; default: if the records have them")
    command.add_argument(
        "--field",
        action="append",
        metavar="ROLE=NAME",
        help="the field that holds the prompt, context, answer, reasoning, system text, messages or tools",
    )
    command.add_argument("--ignore-field", action="append", metavar="NAME", help="of a conversation or of its messages")
    command.add_argument("--skip-broken", action="store_true", help="leave out broken records, and report them")


def _add_prepare_options(prepare: argparse.ArgumentParser) -> None:
    prepare.add_argument("--out", required=True, metavar="DIR", type=_folder_or_s3, help="a folder, or s3://...")
    _add_input_options(prepare)
    prepare.add_argument("--split-by", metavar="FIELD", help="write a source for each of its values, under --out")
    prepare.add_argument("--chat-template", help="instruction, a .jinja file or a chat model; default: the tokenizer's")
    prepare.add_argument(
        "--special-tokens",
        choices=["auto", "text", "tokens"],
        default="auto",
        help="what their spellings in the data are; auto: tokens in a written chat and as a typed end, else text",
    )
    prepare.add_argument("--workers", type=int, help="default: all cores")
    prepare.add_argument("--begin-token", help="the token that begins a document, or none; default: the tokenizer's")
    prepare.add_argument("--end-token", help="the token that ends a document; default: the tokenizer's")


def _add_extend_tokenizer_options(extend: argparse.ArgumentParser) -> None:
    extend.add_argument("--out", required=True, metavar="DIR", type=_output_folder)
    _add_input_options(extend)
    extend.add_argument("--new-tokens", type=_positive, required=True, metavar="N", help="how many to add")
    extend.add_argument("--split-by", metavar="FIELD", help="report on each of its values, in place of each file")
    extend.add_argument("--sample-mb", type=_positive, default=50, metavar="N", help="text to learn from; default: 50")
    extend.add_argument(
        "--ascii-tokens",
        choices=["auto", "yes", "no"],
        default="auto",
        help="whether a token may be all ASCII, which changes English ids; auto: if the text is mostly ASCII words",
    )


def _add_render_options(render: argparse.ArgumentParser) -> None:
    # A flag that was typed wins over a patch, even with its default value. So each flag with a value notes its name.
    render.set_defaults(typed_flags=frozenset())
    render.register("action", None, _StoreAndNote)

    render.add_argument("platform", choices=["docker", "kuberay", "sagemaker", "slurm"])
    _add_config_options(render)
    _add_vary_option(render, required=False)
    render.add_argument("--image", help="default: llama-trainer:latest; on Slurm, no container")
    render.add_argument("--name", help="of the job; default: that of run.dir")
    render.add_argument("--grace-s", type=float, default=300, help="time for a stop's save; default: 300")
    render.add_argument("--efa-interfaces", type=int, metavar="N", help="on each node; default: the instance type's")
    render.add_argument("--max-hours", type=float, help="Slurm, SageMaker: the time limit")
    render.add_argument("--queue", help="KubeRay: the scheduler's queue; Slurm: the partition")
    render.add_argument("--secret", help="with HF_TOKEN in it. KubeRay: a Secret; SageMaker: one in Secrets Manager")
    site = render.add_argument_group("The site's own settings")
    site.add_argument("--patch", metavar="FILE", help="YAML or JSON to merge into the launch file")
    site.add_argument("--env", action="append", metavar="NAME=VALUE", help="a variable for the job")
    docker = render.add_argument_group("Docker")
    docker.add_argument("--detach", action="store_true", help="run in the background, and restart until it is done")
    kuberay = render.add_argument_group("KubeRay")
    kuberay.add_argument("--single-job", action="store_true", help="one RayJob that does all, and frees its nodes")
    kuberay.add_argument("--scheduler", choices=["volcano", "kueue"])
    kuberay.add_argument("--claim", default="shared", help="the volume claim that all pods share; default: shared")
    kuberay.add_argument("--mount", default="/shared", help="where they mount it; default: /shared")
    kuberay.add_argument("--prepare", action="append", metavar="[SOURCE=]INPUT", help="text for a folder in data.path")
    kuberay.add_argument("--prepare-flags", metavar="TEXT", help="such as --prepare-flags='--text-key body'")
    sagemaker = render.add_argument_group("SageMaker")
    sagemaker.add_argument("--role", help="the job's IAM role, as an ARN")
    sagemaker.add_argument("--s3", metavar="s3://BUCKET/PREFIX", help="for checkpoints and the model")
    sagemaker.add_argument("--spot", action="store_true")
    sagemaker.add_argument("--fast-file", action="store_true", help="stream the channels from S3, and copy nothing")
    sagemaker.add_argument("--uncompressed", action="store_true", help="upload the model as files, not model.tar.gz")


class _Parser(argparse.ArgumentParser):
    """Keeps secrets out of its errors, which repeat the arguments."""

    def error(self, message: str) -> NoReturn:
        super().error(console.redact(message))


class _StoreAndNote(argparse.Action):
    """Stores a flag's value, and adds the flag's name to `typed_flags`."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        setattr(namespace, self.dest, values)
        namespace.typed_flags |= {self.dest}


class _ShowVersion(argparse.Action):
    """Looks the version up only when it is asked for."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        console.say(f"trainer {version('llama-trainer')}")
        parser.exit()
