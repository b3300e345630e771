"""The speed of scoring multiple-choice tasks, over that of lm-evaluation-harness, and the memory that it takes.

python scripts/bench/tasks.py [--questions 1000] [--shots] [--model HuggingFaceTB/SmolLM2-135M]

It needs `pip install 'lm_eval[hf]==0.4.13'`. The questions are in HellaSwag's, ARC's and Winogrande's shapes, a third
each. Every contender encodes and scores the same requests in fp32, on all cores, with its model already loaded. The
harness gets the batch size that is fastest on a tenth of the requests.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from lm_eval.models.huggingface import HFLM
from transformers import AutoConfig, AutoModelForCausalLM

from trainer.config.schema import ModelConfig
from trainer.model import published
from trainer.model.hf_config import resolve_shape
from trainer.tasks.files import read_questions
from trainer.tasks.task import load_tasks
from trainer.tokens.tokenizer import read_tokenizer
from trainer.tools.inference import load_model
from trainer.tools.task_scoring import log_likelihoods

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.support.harness_tasks import TASKS, write_tasks
from tests.support.small import write_tokens

BATCH_SIZES = (4, 16, 64)
SEQ_LEN = 2048
TRAINER = [sys.executable, "-m", "entrypoint"]


def log_samples(folder: Path, questions: int, with_shots: bool) -> list[str]:
    """Has the harness write the tasks' files, as a user would."""
    folder.mkdir()
    names = [f"{name}_shots" if with_shots else name for name in ("endings", "facts", "blanks")]
    for number, name in enumerate(names):
        write_tasks(folder, {name: TASKS[name]}, len(range(number, questions, len(names))))
    options = [f"--include_path={folder}", f"--tasks={','.join(names)}", "--log_samples", f"--output_path={folder}/out"]
    subprocess.run([sys.executable, "-m", "lm_eval", "--model=dummy", *options], check=True, capture_output=True)
    return sorted(map(str, folder.glob("out/**/samples_*.jsonl")))


def time_harness(model: Path, paths: list[str]) -> tuple[float, int, np.ndarray]:
    """Returns its seconds, its batch size and its log-likelihoods."""
    questions = [question for path in paths for question in read_questions(path)]

    def score(some_questions: list, batch_size: int) -> tuple[float, np.ndarray]:
        harness = HFLM(pretrained=str(model), dtype="float32", device="cpu", batch_size=batch_size)
        requests = [SimpleNamespace(args=request) for question in some_questions for request in question.requests]
        began = time.perf_counter()
        results = harness.loglikelihood(requests, disable_tqdm=True)
        return time.perf_counter() - began, np.array([value for value, _ in results])

    best_size = min(BATCH_SIZES, key=lambda size: score(questions[::10], size)[0])
    seconds, values = score(questions, best_size)
    return seconds, best_size, values


def time_eval(folder: Path, paths: list[str]) -> tuple[float, np.ndarray]:
    shape = resolve_shape(ModelConfig(init_from=str(folder)))
    model = load_model(shape, folder, SEQ_LEN, cpu_only=True, precision="fp32")
    began = time.perf_counter()
    values = []
    for task in load_tasks(paths, read_tokenizer(str(folder)), shape.vocab_size, SEQ_LEN):
        of_requests = log_likelihoods(model, task, SEQ_LEN)
        for question, first in zip(task.questions, task.first_requests, strict=False):
            values += [of_requests[first + request] for request in question.request_of_choice]
    return time.perf_counter() - began, np.array(values)


def run_command(model: Path, paths: list[str], folder: Path) -> list[str]:
    """Returns a command that trains one step, and then scores the tasks."""
    data = write_tokens(folder / "tokens", np.arange(100, 100 + 2 * SEQ_LEN))
    settings = [f"model.init_from={model}", f"data.path={data}", f"data.seq_len={SEQ_LEN}", f"run.dir={folder}/run"]
    settings += ["train.max_steps=1", "train.global_batch_size=1", "eval.at_start=false", "parallel.device=cpu"]
    return [*TRAINER, "train", *settings, f"eval.tasks={json.dumps(paths)}"]


def time_run(model: Path, paths: list[str], folder: Path) -> float:
    """Returns the seconds of a run's evaluation. A run encodes its tasks only once, at its start."""
    subprocess.run(run_command(model, paths, folder), check=True, capture_output=True)
    return json.loads((folder / "run/metrics.jsonl").read_text())["eval_s"]


def peak_megabytes(command: list[str]) -> float:
    """Returns the peak of the command's largest process. A new interpreter starts it, so that ours does not count."""
    code = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True, capture_output=True)"
    code += "; print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    return int(subprocess.check_output([sys.executable, "-c", code, *command])) / 1000


def write_thin_model(model: Path, folder: Path) -> Path:
    """With so little model, any memory that grows with the questions stands out."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = AutoConfig.from_pretrained(model, num_hidden_layers=1, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    for name, content in read_tokenizer(str(model)).files().items():
        (folder / name).write_bytes(content)
    return folder


def compare_speed(model: Path, paths: list[str], scratch: Path) -> None:
    harness_s, batch_size, theirs = time_harness(model, paths)
    eval_s, ours = time_eval(model, paths)
    run_s = time_run(model, paths, scratch / "timed")
    print(f"The harness, at batch size {batch_size}: {harness_s:.1f} s for {len(theirs):,} requests")
    print(f"trainer eval: {eval_s:.1f} s, {harness_s / eval_s:.2f}x as fast")
    print(f"A run: {run_s:.1f} s, {harness_s / run_s:.2f}x as fast")
    print(f"The log-likelihoods of trainer eval differ from the harness's by at most {abs(ours - theirs).max():.1e}")


def compare_memory(model: Path, few: list[str], many: list[str], scratch: Path) -> None:
    thin = write_thin_model(model, scratch / "thin")
    of_eval = [peak_megabytes([*TRAINER, "eval", str(thin), f"eval.tasks={json.dumps(each)}"]) for each in (few, many)]
    of_run = [peak_megabytes(run_command(thin, each, scratch / name)) for name, each in (("few", few), ("many", many))]
    for name, (small, large) in (("trainer eval", of_eval), ("A run", of_run)):
        print(f"{name}: {small:,.0f} MB, and {large:,.0f} MB with ten times the questions, {large / small:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--questions", type=int, default=1000)
    parser.add_argument("--shots", action="store_true", help="3 to 5 shots before each question")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--only", choices=["speed", "memory"])
    options = parser.parse_args()
    model = published.locate("--model", options.model)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        os.environ["HF_DATASETS_CACHE"] = f"{scratch}/cache"
        paths = log_samples(scratch / "tasks", options.questions, options.shots)
        if options.only != "memory":
            compare_speed(model, paths, scratch)
        if options.only != "speed":
            more = log_samples(scratch / "more-tasks", 10 * options.questions, options.shots)
            compare_memory(model, paths, more, scratch)


if __name__ == "__main__":
    main()
