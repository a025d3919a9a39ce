"""Hooks watch a run as it trains. Bind `Runner.hooks = [@MyHook(), @WandB()]`."""

from runners.experiment.hooks.mlflow import MLflow
from runners.experiment.hooks.model_video import ModelVideo
from runners.experiment.hooks.video import Video
from runners.experiment.hooks.wandb import WandB
from runners.experiment.run import Hook

__all__ = ["Hook", "MLflow", "ModelVideo", "Video", "WandB"]
