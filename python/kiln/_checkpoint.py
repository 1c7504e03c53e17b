"""Saving and resuming a training run."""

from collections.abc import Mapping
from typing import TypeAlias

from . import _kiln
from ._batches import Batches
from ._tensor import Tensor
from ._types import Path, encoded
from .nn import Module, SkippedKeys
from .optim import GradScaler, Optimizer, Scheduler

Part: TypeAlias = Module | Optimizer | Scheduler | GradScaler | Batches | Tensor


class Checkpoint:
    """A model, the random state and named parts, as one safetensors file that C++ reads and writes too.

    checkpoint = kiln.Checkpoint(model, optimizer=optimizer, scheduler=scheduler, epoch=kiln.tensor(0))
    """

    def __init__(self, model: Module, /, **parts: Part) -> None:
        if not isinstance(model, Module):
            raise TypeError(f"Checkpoint: the model must be a Module, but is a {type(model).__name__}")
        for name, part in parts.items():
            if not isinstance(part, Part):
                raise TypeError(
                    f"Checkpoint: {name} is a {type(part).__name__}, but must be a module, optimizer, scheduler, "
                    "scaler, batches or tensor. Keep a number in a tensor, which a load can change"
                )
        self._model, self._parts = model, parts

    def save(self, path: Path, metadata: Mapping[str, str] | None = None) -> None:
        """Writes the file. Whatever happens, `path` holds the old checkpoint or the new one, whole.

        A run that has diverged, such as one with NaN in a parameter, is an error, and nothing is written.
        """
        self._use(path, dict(metadata or {}))

    def load(self, path: Path) -> None:
        """Restores every part in place, so that compiled steps stay valid. After an error no part has changed.

        An optimizer's state follows its parameters by name.
        """
        self._use(path, None)

    def _use(self, path: Path, metadata: dict[str, str] | None) -> None:
        parts = {name: _native(part) for name, part in self._parts.items()}
        _kiln.use_checkpoint(self._model._mirror(only_saved=True), parts, encoded(path), metadata)


def load_weights(model: Module, path: Path, strict: bool = True, *, prefix: str = "") -> SkippedKeys:
    """Loads only parameters and buffers, from a checkpoint or a plain file. A tied weight needs one of its names.

    Without `strict`, missing and unexpected entries are passed over and returned. After an error nothing has changed.
    `prefix` says where the model is in a file that holds more, such as "state_dict" in a checkpoint of `torch.save`.
    """
    return SkippedKeys(*_kiln.load_weights(model._mirror(only_saved=True), encoded(path), strict, prefix))


def _native(part: Part) -> object:
    if isinstance(part, Module):
        return part._mirror(only_saved=True)
    return part if isinstance(part, Tensor) else part._native
