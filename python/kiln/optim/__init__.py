"""Optimizers, learning rate schedules and loss scaling."""

from ._generated import *  # noqa: F403
from ._lbfgs import LBFGS as LBFGS
from ._optimizers import Optimizer as Optimizer
from ._optimizers import ParamGroup as ParamGroup
from ._scaler import GradScaler as GradScaler
from ._schedules import Schedule as Schedule
from ._schedules import Scheduler as Scheduler

globals()["__all__"] = [_name for _name in dir() if _name[0] != "_"]  # type checkers would misread a plain assignment
