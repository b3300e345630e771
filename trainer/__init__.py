"""Does the work of one rank. docs/architecture.md has the map.

This file imports none of the packages below it, because the entrypoint uses those parts that need no torch.
"""
