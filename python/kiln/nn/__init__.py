"""Modules and layers, with PyTorch's names, options and initialisation."""

from . import init as init
from . import utils as utils
from ._attention import MultiheadAttention as MultiheadAttention
from ._attention import TransformerEncoderLayer as TransformerEncoderLayer
from ._containers import ModuleList as ModuleList
from ._containers import Sequential as Sequential
from ._generated import *  # noqa: F403
from ._layer import Identity as Identity
from ._module import Module as Module
from ._module import Parameter as Parameter
from ._module import SkippedKeys as SkippedKeys
from ._training import checkpoint as checkpoint
from ._training import is_recomputing as is_recomputing
from ._training import update_moving_average as update_moving_average

globals()["__all__"] = [_name for _name in dir() if _name[0] != "_"]  # type checkers would misread a plain assignment
