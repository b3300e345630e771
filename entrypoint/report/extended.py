"""Says what `extend-tokenizer` has learnt, and how many tokens it saves on each input."""

from pathlib import Path

from entrypoint.report import samples
from trainer.prepare.text_sample import TextSample
from trainer.tokens.extension import Extension
from trainer.tokens.tokenizer import Tokenizer
from trainer.util import console
from trainer.util.plural import count_of

_HEADING = "Tokens per byte"


def report(out: Path, old: Tokenizer, extension: Extension, sample: TextSample) -> None:
    new = extension.tokenizer
    learnt_mb = _bytes_in(sample.whole.texts) / 1e6
    read_mb = sample.whole.offered_bytes / 1e6
    console.say(f"The tokens are learnt from {learnt_mb:,.2f} MB of the {read_mb:,.2f} MB of text.")
    if sample.skipped_records:
        console.warn(f"Broken records skipped: {sample.skipped_records:,}.")

    width = max(map(len, [_HEADING, *sample.by_part]))
    console.say(f"  {_HEADING:<{width}}  before   after   ratio")
    for part, reservoir in sample.by_part.items():
        before = _tokens_per_byte(old, reservoir.texts)
        after = _tokens_per_byte(new, reservoir.texts)
        ratio = after / before if before else 1.0
        console.say(samples.printable(f"  {part:<{width}}  {before:6.3f}  {after:6.3f}  {ratio:6.2f}"))

    if extension.joins_ascii:
        console.say("New tokens may be all ASCII, so English text can get other ids. --ascii-tokens no prevents that.")
    else:
        console.say("English text keeps its ids. For a language that is written in ASCII, add --ascii-tokens yes.")
    if extension.missing_bytes:
        console.say(f"The new tokens include {count_of(extension.missing_bytes, 'byte')} that {old.name} drops.")
    added = count_of(new.vocab_size - old.vocab_size, "new token")
    console.say(f"{out} holds {added}, with the ids {old.vocab_size:,} to {new.vocab_size - 1:,}.")
    console.say("Prepare all of a run's data with this tokenizer, also any English.")


def _tokens_per_byte(tokenizer: Tokenizer, texts: list[str]) -> float:
    encodings = tokenizer.engine.encode_batch_fast(texts, add_special_tokens=False)
    return sum(map(len, encodings)) / _bytes_in(texts)


def _bytes_in(texts: list[str]) -> int:
    return sum(len(text.encode()) for text in texts)
