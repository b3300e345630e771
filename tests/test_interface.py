"""What users build on: the commands, flags, config keys and Python names of the manual and of each release."""

import ast
import inspect
import json
import pkgutil
import re
import runpy

import pytest

from entrypoint import aws_flags, cli
from tests.support.command import ROOT
from trainer.config.catalog import BUILT_IN
from trainer.config.schema import KEYS, Config
from trainer.config.sources import recipes

RELEASES = sorted(ROOT.glob("tests/fixtures/released/*.json"))
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
DOCUMENTED_NAMES = runpy.run_path(str(ROOT / "scripts/record-interface"))["documented_names"](ROOT)
COMMANDS = cli._parsers()[1]
# These look like config keys, but are files, a key of the checkpoint's manifest, and the start of a tensor's name.
NOT_KEYS = {"data.md", "model.safetensors", "model.tar", "train.sbatch", "train.sh", "data.files", "model.layers"}
NOT_KEYS |= {"model.generate", "model.gguf"}  # A call in Python, and a file.
# The changelog must give the setting that restores each of these.
NEW_DEFAULTS = dict.fromkeys(
    ["data.document_mask", "train.max_steps", "optim.lr", "optim.warmup_steps", "optim.weight_decay", "eval.at_start"],
    "auto",
)
NEW_FLAG_DEFAULTS = {"prepare --text-key": None, "plan --mfu": None}

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)


def recorded(release, section):
    return json.loads(release.read_text())[section]


@each_release
def test_commands_and_flags_take_what_they_took(release):
    actions = {
        f"{name} {spelling}": action
        for name, command in cli._parsers()[1].items()
        for action in command._actions
        for spelling in action.option_strings or [action.dest]
    }
    for name, (nargs, default, required, choices) in recorded(release, "flags").items():
        action = actions.pop(name)
        assert (action.nargs, action.default) == (nargs, NEW_FLAG_DEFAULTS.get(name, default)), name
        assert action.default == default or f"{name.split()[1]} {default}" in (ROOT / "CHANGELOG.md").read_text()
        assert action.required <= required, name
        assert action.choices is None or set(action.choices) >= set(choices), name
    commands = {name.split()[0] for name in recorded(release, "flags")}
    assert not [name for name, action in actions.items() if action.required and name.split()[0] in commands]
    assert recorded(release, "sample flags").items() <= {k: v.switch for k, v in aws_flags.FLAGS.items()}.items()


@each_release
def test_keys_keep_their_types_and_defaults_and_names_stay_known(release):
    defaults = Config().flat()
    for name, (kind, default) in recorded(release, "keys").items():
        assert defaults[name] == NEW_DEFAULTS.get(name, default), name
        assert defaults[name] == default or f"{name}={json.dumps(default)}" in (ROOT / "CHANGELOG.md").read_text()
        if kind.startswith("typing.Literal"):  # It may gain choices.
            assert set(KEYS[name].type.__args__) >= set(ast.literal_eval(kind.removeprefix("typing.Literal"))), name
        else:
            assert str(KEYS[name].type) == kind, name
    assert recorded(release, "models").keys() <= BUILT_IN.keys()
    assert recorded(release, "recipes").keys() <= recipes().keys()


@each_release
def test_the_table_of_python_names_keeps_its_rows(release):
    for name, arguments in recorded(release, "documented names").items():
        assert name in DOCUMENTED_NAMES
        assert DOCUMENTED_NAMES[name][: len(arguments)] == arguments, name


@pytest.mark.parametrize("name", DOCUMENTED_NAMES)
def test_a_documented_name_is_a_class_or_a_function_that_takes_the_arguments_shown(name):
    found = pkgutil.resolve_name(name)
    short_name = name.partition(":")[2]
    if short_name.endswith("Error"):
        assert issubclass(found, Exception)
    elif short_name[0].isupper():
        assert inspect.isclass(found)
    else:
        assert inspect.isfunction(found)

    arguments = DOCUMENTED_NAMES[name]
    if arguments:
        bound = inspect.signature(found).bind(*arguments)
        for parameter, shown in bound.arguments.items():
            is_an_example_value = not shown.isidentifier()  # Such as config.model.
            assert is_an_example_value or parameter == shown


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("trainer.data.corpus:Corpus.read", ["positions"]),
        ("trainer.runs.folder:RunFolder.metrics", []),
        ("trainer.runs.folder:RunFolder.events", []),
        ("trainer.model.llama:Llama.forward", ["tokens", "labels"]),
    ],
)
def test_a_documented_method_takes_the_arguments_shown(method, arguments):
    bound = inspect.signature(pkgutil.resolve_name(method)).bind("self", *arguments)
    assert list(bound.arguments) == ["self", *arguments]


def commands_shown(page):
    """Yields the command and the other words of each call of the trainer, in a code block or between backticks."""
    text = page.read_text().replace("\\\n", " ")
    command_names = "|".join(COMMANDS)
    in_blocks = re.findall(
        r"^trainer ([^#\n]*)", "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)), re.MULTILINE
    )
    in_prose = re.findall(r"`trainer ([^`]*)`", text)
    without_program = re.findall(rf"`((?:{command_names}) [^`]*)`", text)
    for call in [*in_blocks, *in_prose, *without_program]:
        words = call.split()
        if words[0] in COMMANDS:
            yield words[0], words[1:]
        elif words != ["--version"]:
            assert words[0].startswith("-") or "=" in words[0] or words[0] == "COMMAND", f"{page.name}: {call}"
            yield "train", words


def flags_of(command):
    flags = {spelling for action in COMMANDS[command]._actions for spelling in action.option_strings}
    if command in cli._COMMANDS_WITH_AWS_FLAGS:
        flags.update(aws_flags.FLAGS)
    return flags


def test_the_flags_that_the_manual_shows_exist():
    checked = 0
    for page in PAGES:
        for command, words in commands_shown(page):
            shown = {word.partition("=")[0] for word in words if re.match(r"--?[a-z]", word)}
            assert shown <= flags_of(command), f"{page.name}: trainer {command}"
            checked += len(shown)
    assert checked > 80


def test_the_config_keys_that_the_manual_shows_exist():
    sections = "|".join({key.partition(".")[0] for key in KEYS if "." in key})
    key_pattern = re.compile(rf"(?<![\w./-])(?:{sections})\.[a-z][a-z0-9_]*")
    checked = 0
    for page in PAGES:
        shown = set(key_pattern.findall(page.read_text())) - NOT_KEYS
        assert shown <= KEYS.keys(), page.name
        checked += len(shown)
    assert checked > 200
