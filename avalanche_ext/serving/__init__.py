"""Predicting with finished tasks. Nothing here imports Avalanche or wandb. Private."""
