"""The checks that a run's data means to the model what it meant to whoever made it. A start and `doctor` make them."""

from collections.abc import Collection

from trainer.data.chat_format import check_one_template
from trainer.data.padding_check import check_padding
from trainer.data.run_data import RunData
from trainer.data.tokenizer_checks import check_against_model
from trainer.tokens.tokenizer import Tokenizer


def check_suitability(
    data: RunData, of_model: Tokenizer | None, vocab_size: int, named: Tokenizer | None, accepted: Collection[str]
) -> list[str]:
    """Refuses what would give a wrong model, in the data of all stages to come. Returns the warnings.

    `named` is data.tokenizer. `accepted` has the names and fingerprints of the sources that the run already has.
    """
    sources = data.training + data.held_out
    warnings = check_against_model(sources, of_model, vocab_size, named, accepted)
    warnings += check_padding(sources, accepted)
    for corpus in data.corpora:
        warnings += check_one_template(corpus.training, accepted)
    return list(dict.fromkeys(warnings))
