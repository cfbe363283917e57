"""`python -m graphmod` is the `graphmod` command."""

import sys

from graphmod.cli.commands import main

if __name__ == "__main__":
    sys.exit(main())
