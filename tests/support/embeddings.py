"""Settings for runs that train the embedding and the head in a way of their own."""

# This run trains only the embeddings for a while, twice.
ONLY_EMBEDDINGS_IN = (1, 2, 3, 8, 9)
WARMING_UP = [
    "train.only=embeddings",
    "stages=[{after_step: 3, train.only: all}, {after_step: 7, train.only: embeddings},"
    " {after_step: 9, train.only: all}]",
]
TIED = "model.overrides.tie_word_embeddings=true"
BOTH = "lora.also_train=[embed_tokens,lm_head]"
