"""Local tasks for lm-evaluation-harness, in the shapes of its well-known ones. The questions are made from word lists.

    python -m tests.support.harness_tasks tests/fixtures/harness

That runs the harness on SmolLM2-135M, and stores the samples that it logs, with its scores. The tests read those files,
so they need no harness. `scripts/bench/tasks.py` uses the same tasks at a larger size.
"""

import gzip
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

MODEL = "HuggingFaceTB/SmolLM2-135M"
PEOPLE = ["The baker", "A gardener", "The pilot", "A nurse", "The café's owner", "A teacher", "The plumber", "A farmer"]
PLACES = ["in the kitchen", "behind the house", "near the harbour", "at the market", "in a small workshop"]
TIMES = ["Early in the morning", "After a long lunch", "On a rainy afternoon", "Just before it gets dark"]
JOBS = [
    ("fills a kettle with water", "puts it on the stove and waits until the water begins to boil."),
    ("digs a hole in the soft earth", "sets a young tree into it and presses the soil down around the roots."),
    ("opens a tin of blue paint", "dips a brush into it and starts on the upper edge of the door."),
    ("takes the flat tyre off a bicycle", "looks for the hole and covers it with a rubber patch."),
    ("cuts a loaf into slices", "spreads butter on each and lays them on a plate."),
    ("hangs wet shirts on a line", "fastens them with pegs so that the wind cannot carry them off."),
]
FACTS = [
    ("What do bees make from the nectar of flowers?", "honey"),
    ("Which gas do green plants give off in daylight?", "oxygen"),
    ("What does water turn into at 0 °C?", "ice"),
    ("Which force pulls a dropped stone to the ground?", "gravity"),
    ("Which organ pumps blood through the body?", "the heart"),
    ("What does a thermometer measure?", "the temperature of something"),
    ("Where does the light of the moon come from?", "the sun"),
    ("What does a caterpillar become?", "a butterfly or a moth"),
]
THINGS = [("piano", "box"), ("sofa", "van"), ("melon", "jar"), ("book", "pocket"), ("tractor", "shed"), ("cake", "tin")]


def _ending(chance):
    (beginning, right), *others = chance.sample(JOBS, 4)
    endings = chance.sample([right, *(ending for _, ending in others)], 4)
    person = chance.choice(PEOPLE).lower()
    scene = f"{chance.choice(TIMES)}, {person} is at work {chance.choice(PLACES)}. Nobody else is there to help."
    return {"query": f"{scene} The worker {beginning}, and then", "choices": endings, "label": endings.index(right)}


def _fact(chance):
    (question, right), *others = chance.sample(FACTS, chance.choice([3, 4, 4, 5]))
    choices = chance.sample([right, *(answer for _, answer in others)], len(others) + 1)
    asker = f"{chance.choice(PEOPLE)} {chance.choice(PLACES)} wants to know."
    return {"question": f"{asker} {question}", "choices": choices, "label": choices.index(right), "right": right}


def _blank(chance):
    thing, container = chance.choice(THINGS)
    label = chance.randrange(2)
    opening = f"{chance.choice(PEOPLE)} could not get the {thing} into the {container} {chance.choice(PLACES)}, as the"
    return {"contexts": [f"{opening} {thing}", f"{opening} {container}"], "label": label, "end": _SIZES[label]}


def _sum(chance):
    total = chance.randrange(4)
    first = chance.randint(0, total)
    return {"question": f"{first} + {total - first} =", "choices": chance.sample("0123", 4), "right": str(total)}


def _several_right(chance):
    numbers = chance.sample([2, 4, 6], 2) + chance.sample([1, 3, 5], 2)
    chance.shuffle(numbers)
    labels = [index for index, number in enumerate(numbers) if number % 2 == 0]
    return {"question": "An even number is", "choices": [f"the number {each}" for each in numbers], "labels": labels}


def _sentences(chance):
    person = chance.choice(PEOPLE)
    return {"choices": [f"{person} is {chance.choice(PLACES)}.", f"{person} are {chance.choice(PLACES)}."]}


def _spaced(chance):
    fact = _fact(chance)
    return fact | {"choices": [f" {choice}" for choice in fact["choices"]]}


def _metrics(*names):
    return {"metric_list": [{"metric": name, "aggregation": "mean", "higher_is_better": True} for name in names]}


_SIZES = ["was too large.", "was too small."]
_BOTH = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"}
_BOTH |= _metrics("acc", "acc_norm")
_ASKED = _BOTH | {"doc_to_text": "Question: {{question}}\nAnswer:"}
_ENDINGS = _BOTH | {"doc_to_text": "{{query}}"}
_BLANKS = _BOTH | {"doc_to_text": "label", "doc_to_choice": "contexts", "doc_to_target": "end"}
_LETTERS = "{{question}}\n{% for text in choices %}{{'ABCDE'[loop.index0]}}. {{text}}\n{% endfor %}Answer:"
# By name: what makes a question, and the task's settings. The first are HellaSwag's, ARC's and Winogrande's shapes.
TASKS = {
    "endings": (_ending, _ENDINGS),
    "endings_shots": (_ending, _ENDINGS | {"num_fewshot": 3}),
    "facts": (_fact, _ASKED),
    "facts_shots": (_fact, _ASKED | {"num_fewshot": 5}),
    "blanks": (_blank, _BLANKS),
    "blanks_shots": (_blank, _BLANKS | {"num_fewshot": 5}),
    "letters": (_fact, _BOTH | {"doc_to_text": _LETTERS, "doc_to_choice": list("ABCDE"), "num_fewshot": 1}),
    "digits_as_target": (_sum, _BOTH | {"doc_to_text": "{{question}}", "doc_to_target": "right"}),
    "text_as_target": (_fact, _ASKED | {"doc_to_target": "right"}),
    "several_right": (_several_right, _BOTH | {"doc_to_text": "{{question}}", "doc_to_target": "labels"}),
    "mutual_info": (_fact, _ASKED | _metrics("acc", "acc_norm", "acc_mutual_info")),
    "no_context": (_sentences, _BOTH | {"doc_to_text": "", "doc_to_target": 0}),
    "no_delimiter": (_fact, _ASKED | {"doc_to_text": "Question: {{question}}\nAnswer: ", "target_delimiter": ""}),
    "spaced_choices": (_spaced, _ASKED | {"target_delimiter": ""}),
    "line_break": (_fact, _ASKED | {"target_delimiter": "\n"}),
}
_OTHER = {"doc_to_text": "{{question}}", "doc_to_target": " {{right}}"}
_GENERATION = {"output_type": "generate_until", "generation_kwargs": {"until": ["."], "max_gen_toks": 2}}
_PERPLEXITY = {"output_type": "loglikelihood_rolling", "metric_list": [{"metric": "bits_per_byte"}]}
OTHER_KINDS = {
    "generation": (_fact, _OTHER | _GENERATION | _metrics("exact_match")),
    "last_word": (_fact, _OTHER | {"output_type": "loglikelihood"} | _metrics("acc")),
    "perplexity": (_fact, _OTHER | _PERPLEXITY),
}


def write_tasks(folder, tasks, questions):
    """Writes each task's questions and its YAML file, for the harness's --include_path."""
    for name, (make, settings) in tasks.items():
        files = {}
        for split, count in (("train", 50), ("test", questions)):
            chance = random.Random(f"{name} {split}")
            files[split] = str(Path(folder, f"{name}-{split}.jsonl"))
            Path(files[split]).write_text("".join(json.dumps(make(chance)) + "\n" for _ in range(count)))
        data = {"dataset_path": "json", "dataset_kwargs": {"data_files": files}}
        splits = {"training_split": "train", "test_split": "test"}
        Path(folder, f"{name}.yaml").write_text(yaml.safe_dump({"task": name} | data | splits | settings))


def main(out):
    with tempfile.TemporaryDirectory() as folder:
        write_tasks(folder, TASKS, questions=10)
        write_tasks(folder, OTHER_KINDS, questions=2)
        names = [*TASKS, *OTHER_KINDS]
        model = ["--model=hf", f"--model_args=pretrained={MODEL},dtype=float32", "--device=cpu"]
        tasks = [f"--include_path={folder}", f"--tasks={','.join(names)}"]
        command = [sys.executable, "-m", "lm_eval", *model, *tasks, "--log_samples", f"--output_path={folder}/out"]
        subprocess.run(command, check=True)
        for name in names:
            [samples] = Path(folder).glob(f"out/*/samples_{name}_2*.jsonl")
            Path(out, f"{name}.jsonl.gz").write_bytes(gzip.compress(samples.read_bytes(), mtime=0))
        [results] = Path(folder).glob("out/*/results_*.json")
        scores = json.loads(results.read_text())["results"]
    keys = ("acc", "acc_stderr", "acc_norm", "acc_norm_stderr")
    kept = {name: {key: scores[name][f"{key},none"] for key in keys} for name in TASKS}
    Path(out, "scores.json").write_text(json.dumps(kept, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
