"""Small tools that know nothing of training: the console, a stopwatch and reading ahead."""
