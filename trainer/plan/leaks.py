"""Makes sure that no held-out figure includes text that the run trains on."""

from collections.abc import Iterable, Mapping

from trainer.checkpoint.start_point import StartPoint
from trainer.config.phases import naming_the_phase
from trainer.data.corpus import Corpus
from trainer.data.held_out import leaking_file, trained_files
from trainer.data.run_data import RunData
from trainer.data.samples import Samples
from trainer.errors import InputError
from trainer.util import console

_REMEDY = "Hold out other text with data.val_path."


def keep_held_out_apart(data: RunData, point: StartPoint) -> None:
    """Refuses held-out data that any phase trains on, or that the checkpoint has been trained on.

    A run that is under way cannot begin again, so it goes on without those held-out sets.
    """
    earlier = point.saved.trained_files if point.saved else {}
    trained = trained_files([(samples.source, samples.tokens.stop) for samples in data.training], earlier)
    problems: list[str] = []
    for phase, corpus in zip(data.phases, data.corpora, strict=True):
        if point.is_resume:
            problems += _drop_leaks(corpus, trained)
            continue
        with naming_the_phase(phase.after_step):
            refuse_leaks(corpus, trained)
    for problem in dict.fromkeys(problems):
        console.warn(f"{problem} So it is left out of the evaluations.")


def refuse_leaks(corpus: Corpus, trained: Mapping[str, int]) -> None:
    data = corpus.config.data
    if data.val_fraction and not corpus.held_out:
        raise InputError(
            f"data.val_fraction is {data.val_fraction}, but the run has trained on all parts of "
            f"{', '.join(data.path)}. {_REMEDY}"
        )
    for samples in corpus.held_out:
        problem = _leak_in(samples, trained)
        if problem:
            raise InputError(f"{problem} {_REMEDY}")


def _drop_leaks(corpus: Corpus, trained: Mapping[str, int]) -> Iterable[str]:
    problems = [_leak_in(samples, trained) for samples in corpus.held_out]
    corpus.held_out = [samples for samples, problem in zip(corpus.held_out, problems, strict=True) if not problem]
    return filter(None, problems)


def _leak_in(samples: Samples, trained: Mapping[str, int]) -> str | None:
    file = leaking_file(samples.source, samples.tokens.start, trained)
    return file and f"The held-out data of {samples.source.name} includes text that the run trains on, in {file}."
