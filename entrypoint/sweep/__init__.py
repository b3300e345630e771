"""`trainer sweep`: one ordinary run for each combination of the varied keys, and their comparison.

`axes` reads `--vary`, and `grid` makes each run's config. `runner` starts the runs in turn, and keeps a `run_record`
for each. `rows` reads how far they have come, `ranking` and `edges` compare them, and `report` prints the result.
"""
