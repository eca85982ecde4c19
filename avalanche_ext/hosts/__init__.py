"""What drives the engine: our own strategies, and Avalanche's strategies through a plugin. Private."""
