"""Modules and layers, with PyTorch's names, options and initialisation."""

from . import utils as utils
from ._containers import ModuleList as ModuleList
from ._containers import Sequential as Sequential
from ._generated import *  # noqa: F403
from ._layer import Identity as Identity
from ._module import Module as Module
from ._module import Parameter as Parameter
from ._module import SkippedKeys as SkippedKeys

globals()["__all__"] = [_name for _name in dir() if _name[0] != "_"]  # type checkers would misread a plain assignment
