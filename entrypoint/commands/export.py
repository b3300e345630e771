"""`trainer export`: writes a checkpoint as a Hugging Face folder."""

import argparse

from entrypoint.commands.one_run import url_of_one_run
from entrypoint.commands.trained import base_of
from trainer.checkpoint.locate import find_averaged, find_checkpoint
from trainer.checkpoint.locate_best import find_best
from trainer.errors import InputError, Status
from trainer.runs.disk_rehearsal import require_usable_output
from trainer.tokens.tokenizer import read_tokenizer
from trainer.util import console


def run(options: argparse.Namespace) -> int:
    require_usable_output("--out", options.out)
    tokenizer_files = read_tokenizer(options.tokenizer).files() if options.tokenizer else None
    find = find_best if options.best else find_checkpoint
    checkpoint, *earlier = find_averaged(find(url_of_one_run(options.run)), options.average_last)
    if options.adapter and not checkpoint.manifest.base:
        raise InputError(f"--adapter is for a run with LoRA, and {checkpoint.folder} has no adapters.")
    if options.adapter and earlier:
        raise InputError("--adapter does not go with --average-last: the mean of adapters has a higher rank.")
    from trainer.tools.export import export  # Imports torch, so bad arguments are refused first.

    export(
        checkpoint,
        options.out,
        options.dtype,
        tokenizer_files,
        averaged_with=earlier,
        base=base_of(options),
        adapter=options.adapter,
    )
    steps = ", ".join(str(each.manifest.step) for each in (*reversed(earlier), checkpoint))
    console.say(f"Exported {'the mean of steps' if earlier else 'step'} {steps} to {options.out}.")
    return Status.DONE
