"""Optimizers, learning rate schedules and loss scaling."""

from ._optimizers import SGD, Adam, AdamW, Optimizer, ParamGroup
from ._scaler import GradScaler
from ._schedules import Schedule, Scheduler, cosine, one_cycle, step_decay, warmup

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "GradScaler",
    "Optimizer",
    "ParamGroup",
    "Schedule",
    "Scheduler",
    "cosine",
    "one_cycle",
    "step_decay",
    "warmup",
]
