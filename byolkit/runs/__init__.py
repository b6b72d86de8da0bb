"""A training run: its folder, log and checkpoints. Nothing here knows a framework."""

from byolkit.runs.run import Run

__all__ = ["Run"]
