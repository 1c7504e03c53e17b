"""Reading and writing tensors.

A file's format is found from its content: safetensors, .npy, .npz, IDX or a table of text, each gzipped or not.
Tensors are loaded on the CPU. Every error names the file.
"""

from collections.abc import Mapping

from . import _kiln
from ._arguments import Path, checked_state, encoded
from ._tensor import Tensor

__all__ = ["load", "load_metadata", "load_tensor", "save", "save_tensor"]


def load(path: Path) -> dict[str, Tensor]:
    """All of a file's arrays, or the columns of a table with a header. One without a name is called "data"."""
    return _kiln.load(encoded(path))


def load_tensor(path: Path) -> Tensor:
    """The array of a file that holds exactly one. A table gives [rows, columns]."""
    return _kiln.load_tensor(encoded(path))


def load_metadata(path: Path) -> dict[str, str]:
    """The text that is stored beside a file's tensors, without reading those."""
    return _kiln.load_metadata(encoded(path))


def save(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> None:
    """Writes tensors from any device: as .npz or .npy if `path` ends so, else as safetensors, which has metadata.

    Whatever happens meanwhile, `path` holds either its old content or all of the new.
    """
    _kiln.save(encoded(path), checked_state("save", tensors), dict(metadata or {}))


def save_tensor(path: Path, tensor: Tensor, metadata: Mapping[str, str] | None = None) -> None:
    """As `save`, for one tensor. Where the format has names, it is called "data"."""
    _kiln.save_tensor(encoded(path), tensor, dict(metadata or {}))
