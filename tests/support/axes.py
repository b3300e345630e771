"""Takes one run through several layouts of four ranks."""

from tests.support.small import learnable_tokens, write_tokens

FIVE_LAYERS = ["model.overrides.num_hidden_layers=5", "eval.every_steps=2"]


def two_sources():
    """Returns the settings of a mix, so that each step logs its sources' losses."""
    paths = [write_tokens(f"source-{seed}", learnable_tokens(16 * 70 + 1, seed)) for seed in (2, 3)]
    return [f"data.path=[{', '.join(paths)}]", "data.weights=[3, 1]"]


def pass_through(start, layouts, *settings, **options):
    """Trains two steps on each layout, with an evaluation after them."""
    for layout in layouts:
        keys = [word if "." in word else f"parallel.{word}" for word in layout.split()]
        output = start(*settings, "parallel.procs_per_node=4", "train.stop_after_steps=2", *keys, **options).expect(0)
        assert "after the warm-up" not in output
