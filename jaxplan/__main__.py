"""The entry point of `python -m jaxplan`."""

import sys

from jaxplan.host.cli import main

if __name__ == "__main__":
    sys.exit(main())
