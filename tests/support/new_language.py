"""A made-up language in Thai script, tokenizers that have seen only English, and their extensions."""

import json
import random
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from entrypoint.cli import main
from tests.support.published import BEGIN, END, TURN, write_json, write_model

ENGLISH = topics["types"]
THAI_LETTERS = [chr(code) for code in range(0x0E01, 0x0E2F)]


def sentences(count, seed=0, letters=THAI_LETTERS):
    """The words are the same for any seed, and the first of them are the commonest."""
    spelling = random.Random(0)
    words = ["".join(spelling.choices(letters, k=spelling.randint(2, 5))) for _ in range(40)]
    order = random.Random(seed)
    weights = [1 / rank for rank in range(1, len(words) + 1)]
    return [" ".join(order.choices(words, weights, k=12)) + "." for _ in range(count)]


def write_documents(path, texts, **fields):
    Path(path).write_text("".join(json.dumps({"text": text, **fields}) + "\n" for text in texts))
    return str(path)


def english_bpe(vocab_size, text=ENGLISH, alphabet=None):
    engine = Tokenizer(models.BPE())
    engine.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    engine.decoder = decoders.ByteLevel()
    alphabet = alphabet or pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=vocab_size, initial_alphabet=alphabet, show_progress=False)
    engine.train_from_iterator([text], trainer)
    return engine


def write_english_tokenizer(folder, **options):
    """It has 300 words and then three special tokens, which lie beyond the vocabulary as Llama 3's do."""
    engine = english_bpe(300, **options)
    engine.add_special_tokens([BEGIN, END, TURN])
    Path(folder).mkdir(exist_ok=True)
    engine.save(f"{folder}/tokenizer.json")
    named = {"bos_token": BEGIN, "eos_token": END}
    write_json(f"{folder}/tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", **named})


def extend(*arguments, tokenizer="base", count=60, out="extended"):
    flags = [f"--tokenizer={tokenizer}", f"--new-tokens={count}", f"--out={out}"]
    assert main(["extend-tokenizer", *arguments, *flags]) == 0
    return Tokenizer.from_file(f"{out}/tokenizer.json")


def write_base_model(vocab_size=303, **changes):
    """Writes ./base, and its extension by 60 tokens into ./extended. Returns transformers' model."""
    ends = {"bos_token_id": 300, "eos_token_id": 301}
    model = write_model("base", vocab_size=vocab_size, num_attention_heads=4, **ends | changes)
    write_english_tokenizer("base")
    extend(write_documents("text.jsonl", sentences(200)))
    return model


def prepare_languages(tokenizer="extended", out="tokens"):
    """Returns the settings of a run from ./base on the new language, which holds out some of that and of English."""
    texts = {"thai": sentences(200), "held-out": sentences(6, seed=1), "english": [ENGLISH[:400]]}
    for name, of_source in texts.items():
        assert (
            main(
                [
                    "prepare",
                    write_documents(f"{name}.jsonl", of_source),
                    f"--tokenizer={tokenizer}",
                    f"--out={out}/{name}",
                ]
            )
            == 0
        )
    data = [f"data.path={out}/thai", f"data.val_path=[{out}/held-out, {out}/english]", "data.val_names=[thai, english]"]
    return ["model.config=null", "model.init_from=base", *data]
