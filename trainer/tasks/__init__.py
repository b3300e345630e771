"""Multiple-choice tasks: their files, their token ids, and their places in the samples that the model scores."""
