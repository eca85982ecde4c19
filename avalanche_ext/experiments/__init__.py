"""The command line and what it runs. Private."""

import warnings

# Importing Avalanche warns of this where pip installed no solver. Our GEM needs none.
warnings.filterwarnings("ignore", "no QP solver found")
