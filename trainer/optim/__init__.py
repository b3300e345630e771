"""The update: AdamW, gradient clipping and the learning rate."""
