"""Uses a trained model outside a run: export, evaluation and generation."""
