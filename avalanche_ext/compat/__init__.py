"""Workarounds for Avalanche 0.6, and for the checkpoints of our earlier releases. Private."""
