"""Measures fine-tuning. MODEL is the folder of a small chat model, such as SmolLM2-135M-Instruct.

python scripts/bench/fine_tuning.py packing        padding, and the time to open a million examples
python scripts/bench/fine_tuning.py memory MODEL   the peak of a LoRA step over that of a full one
python scripts/bench/fine_tuning.py task MODEL DIR   a made-up task before and after; DIR keeps the files
"""

import itertools
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import probed

from trainer.config.schema import Config
from trainer.data.corpus import Corpus
from trainer.formats import megatron

NAMES = ["Ana", "Ben", "Chen", "Dara", "Eli", "Farah", "Gus", "Hana", "Ivo", "Jun"]
THINGS = ["hat", "key", "book", "phone", "ring", "bag", "pen", "coat", "map", "cup"]
PLACES = ["park", "bus", "shop", "school", "hotel", "garden", "station", "museum"]


def trainer(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "entrypoint", *map(str, arguments)], check=True)


def packing() -> None:
    """The lengths are log-normal, with a median of 120 tokens, a mean of 180 and a few beyond 2,048, like Dolly's."""
    for count in (15_011, 1_000_000):
        lengths = np.random.default_rng(0).lognormal(4.8, 0.9, count).astype(int) + 4
        with tempfile.TemporaryDirectory() as scratch:
            np.ones(lengths.sum(), "<u2").tofile(f"{scratch}/examples.bin")
            np.ones(lengths.sum(), "u1").tofile(f"{scratch}/examples.mask")
            with Path(scratch, "examples.idx").open("wb") as index:
                rows = np.stack([lengths, np.ones_like(lengths)], 1)
                megatron.write_index(index, np.dtype("<u2"), lambda rows=rows: [rows])
            began = time.perf_counter()
            corpus = Corpus(Config().updated({"data.path": [scratch]}), 2)
            corpus.identity(), corpus.file_digests(), corpus.read(range(32))
            print(f"{corpus.packed[0].describe()} Opening took {time.perf_counter() - began:.2f} s.")


def write_task(model: str, folder: Path) -> list[dict[str, str]]:
    """Prepares lost-property tickets, which are to be filed as place/thing/name. Returns those that are held out."""
    cases = list(itertools.product(NAMES, THINGS, PLACES))
    random.Random(0).shuffle(cases)
    records = [
        {"prompt": f"File this: {name} lost a {thing} in the {place}.", "completion": f"{place}/{thing}/{name}"}
        for name, thing, place in cases
    ]
    folder.mkdir(parents=True, exist_ok=True)
    for name, part in (("train", records[:160]), ("test", records[-40:])):
        (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(record)}\n" for record in part))
        trainer("prepare", folder / f"{name}.jsonl", "--tokenizer", model, "--out", folder / name)
    return records[-40:]


def settings_for(model: str, folder: Path) -> list[str]:
    data = [f"data.path={folder / 'train'}", "data.seq_len=256", "data.document_mask=true"]
    return [f"model.init_from={model}", *data, "train.global_batch_size=1", "parallel.device=cpu"]


def memory(model: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        write_task(model, Path(scratch))
        peaks = []
        for rank in (0, 16):
            arguments = [*settings_for(model, Path(scratch)), f"lora.rank={rank}", "train.max_steps=2"]
            subprocess.run([sys.executable, __file__, "launch", f"{scratch}/peak", *arguments], check=True)
            peaks.append(int(Path(scratch, "peak").read_text()) / 1e6)
    print(f"Full: {peaks[0]:,.0f} MB. LoRA: {peaks[1]:,.0f} MB, or {peaks[1] / peaks[0]:.2f}x.")


def rank_with_probe(result: str) -> None:
    """Notes the process's peak after each update, so the copy that a save makes does not count."""
    from trainer.backends.native.backend import NativeBackend

    update = NativeBackend.update

    def probed_update(*arguments: object) -> object:
        report = update(*arguments)
        Path(result).write_text(str(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024))
        return report

    NativeBackend.update = probed_update
    probed.run_rank()


def score(model: object, records: list[dict[str, str]]) -> int:
    """Counts the answers of transformers' `generate` that are exactly right, and so also stop where they should."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    chats = [[{"role": "user", "content": record["prompt"]}] for record in records]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    ids = AutoModelForCausalLM.from_pretrained(model).float().generate(**prompts, max_new_tokens=16, do_sample=False)
    answers = tokenizer.batch_decode(ids[:, prompts["input_ids"].shape[1] :], skip_special_tokens=True)
    return sum(answer == record["completion"] for answer, record in zip(answers, records, strict=True))


def task(model: str, folder: str) -> None:
    held_out, run = write_task(model, Path(folder)), Path(folder, "run")
    settings = [*settings_for(model, Path(folder)), f"run.dir={run}", f"data.val_path={folder}/test"]
    settings += ["lora.rank=16", "optim.lr=1e-3", "train.epochs=1", "eval.at_start=true", "eval.max_samples=2"]
    trainer(*settings, "train.stop_after_steps=10")
    trainer(*settings)
    trainer("export", run, "--out", exported := Path(folder, "model"))
    print(f"Right answers of {len(held_out)}: {score(model, held_out)} before, and {score(exported, held_out)} after.")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["launch", result, *settings]:
            sys.exit(probed.launch([__file__, "rank", result], settings))
        case ["rank", result, _]:
            rank_with_probe(result)
        case [name, *arguments]:
            {"packing": packing, "memory": memory, "task": task}[name](*arguments)
        case _:
            sys.exit(__doc__)
