"""Gives a file of models its `torch`, `nn`, `F` and `grad`: PyTorch's, or with ZOO_LIBRARY=kiln kiln's.

Any function or layer can be imported from here by its bare name too.
"""

import importlib
import os
from typing import Any

NAME = os.environ.get("ZOO_LIBRARY", "torch")

torch: Any = importlib.import_module(NAME)
nn: Any = torch.nn
F: Any = torch if NAME == "kiln" else nn.functional
grad: Any = torch.grad if NAME == "kiln" else torch.autograd.grad


def __getattr__(name: str) -> Any:
    for owner in () if name.startswith("_") else (F, torch, nn):
        if hasattr(owner, name):
            return getattr(owner, name)
    raise AttributeError(f"{NAME} has no {name}")
