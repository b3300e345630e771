"""Two made-up languages for the small model: one counts up, and the other down. Learning one forgets the other."""

from tests.support.small import VOCAB, learnable_tokens, write_tokens

NAMES = "data.val_names=[up, down]"


def write_languages():
    """Returns the setting that holds out some of each. The training data are ./up and ./down."""
    for name, seed, samples in (("{}", 0, 200), ("held-out-{}", 1, 8)):
        tokens = learnable_tokens(16 * samples + 1, seed)
        write_tokens(name.format("up"), tokens)
        write_tokens(name.format("down"), VOCAB - 1 - tokens)
    return "data.val_path=[held-out-up, held-out-down]"


def with_both_languages():
    """Returns the settings that train on a mix of the two."""
    write_languages()
    return ["data.path=[up, down]", "data.names=[up, down]", "data.weights=[3, 1]"]


def forgetting_run(train):
    """Trains ./base on counting up. Returns the settings of a run that goes on from there with counting down."""
    held_out = write_languages()
    train("run.dir=base", "data.path=up", "train.max_steps=20", "eval.every_steps=0")
    return ["model.init_from=base", "model.config=null", "data.path=down", held_out, NAMES]
