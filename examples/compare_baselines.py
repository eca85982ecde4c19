"""Compare STIL, OSN and our extensions with Naive, EWC, LwF and GEM. The same job as `avalanche-ext compare`."""

import sys

from avalanche_ext.experiments.cli import main

if __name__ == "__main__":
    sys.exit(main(["compare", *sys.argv[1:]]))
