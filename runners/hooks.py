"""Hooks watch a run as it trains. Bind `Runner.hooks = [@MyHook(), @WandB()]`."""

from runners.experiment.hooks.hook import Hook
from runners.experiment.hooks.mlflow import MLflow
from runners.experiment.hooks.video import Video
from runners.experiment.hooks.wandb import WandB

__all__ = ["Hook", "MLflow", "Video", "WandB"]
