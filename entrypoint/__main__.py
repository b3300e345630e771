"""`python -m entrypoint` is the same as the `trainer` command."""

import sys

from entrypoint.cli import main

sys.exit(main())
