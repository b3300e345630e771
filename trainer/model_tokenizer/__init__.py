"""Which tokenizer belongs to a model, which data suits that tokenizer, and the token ids that go with it."""
