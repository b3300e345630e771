"""`trainer extend-tokenizer`: learns more tokens from text, on top of a model's own."""

import argparse
from pathlib import Path

from entrypoint.commands.inputs import describe_inputs, inputs_of, reading_options
from entrypoint.report.extended import report
from trainer.errors import InputError, Status
from trainer.prepare.text_sample import sample_text
from trainer.runs.disk_rehearsal import require_usable_output
from trainer.storage.folder import LocalFolder
from trainer.tokens.extension import extend, require_extensible
from trainer.tokens.tokenizer import Tokenizer, read_tokenizer
from trainer.util import console

_FILES_BETWEEN_REPORTS = 100


def run(flags: argparse.Namespace) -> int:
    out: Path = flags.out
    options = reading_options(flags)
    if out.exists() and any(out.iterdir()):
        raise InputError(f"{out} already exists and is not empty. Choose another --out, or empty it.")
    require_usable_output("--out", out)
    inputs = inputs_of(flags)
    old = read_tokenizer(flags.tokenizer)
    require_extensible(old)
    console.say(describe_inputs(inputs, options))

    def show_progress(index: int) -> None:
        if index and index % _FILES_BETWEEN_REPORTS == 0:
            console.say(f"File {index:,} of {len(inputs):,}.")

    sample = sample_text(inputs, old, options, flags.sample_mb * 10**6, show_progress)
    if not sample.whole.offered_bytes:
        raise InputError(f"There is no text in {', '.join(flags.inputs)}.")
    extension = extend(old, sample.whole.texts, flags.new_tokens, flags.ascii_tokens)
    _write(extension.tokenizer, out)
    report(out, old, extension, sample)
    return Status.DONE


def _write(tokenizer: Tokenizer, out: Path) -> None:
    """Ends with tokenizer.json, so that a kill leaves none without its settings."""
    out.mkdir(parents=True, exist_ok=True)
    for name, content in reversed(tokenizer.files().items()):
        LocalFolder(str(out)).write(name, content)
