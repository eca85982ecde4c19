"""ACC, BWT and both FWTs for Avalanche's EvaluationPlugin, and a wandb logger."""

from avalanche_ext.evaluation.metrics import ContinualMetrics
from avalanche_ext.evaluation.wandb_logger import WandbLogger

__all__ = ["ContinualMetrics", "WandbLogger"]
