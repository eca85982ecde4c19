"""Reads batches, classes and task labels from Avalanche's datasets and experiences. Private."""
