"""Does the work of one rank. docs/architecture.md has the map, and docs/glossary.md has all the terms.

Four words say how long a thing lasts:

- A *run* is one training, from step 0 to its last step. Its folders outlast any process.
- A *job* is one call of `trainer train` on all nodes. A run may take many jobs.
- An *attempt* is one launch of a job's ranks. A restart after a failure is a new attempt.
- A *start* is one way from a checkpoint into the loop. Each attempt makes one, and each rollback makes another.

A *stage* is an entry of the `stages` key, and a *phase* is the steps under one config. Messages say "stage" for both.

A rank's way to a step is `rank.main`, `loop.train.train`, `loop.assembly.run_steps` and `lightning.fit`. Lightning then
calls `TrainingLoop.run_step` and `TrainingLoop.end_step` for each step.

This file imports none of the packages below it, because the entrypoint uses those parts that need no torch.
"""
