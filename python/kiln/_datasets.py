"""Samples that need not fit in memory together."""

import operator
import os
from collections.abc import Callable, Iterable
from typing import Any

from . import _kiln
from ._arguments import names_in
from ._ops.factory import as_tensor
from ._tensor import Tensor
from ._types import Path, encoded


class Dataset:
    """Samples that are made one at a time, when `batches` asks for them. Override `__len__` and `__getitem__`.

    A sample is a CPU tensor, a NumPy array or a number, or a tuple or dict of those. Several threads may ask for
    samples at once. kiln's random ops then draw from a sequence that only the pass and the sample decide.
    """

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define __len__")

    def __getitem__(self, index: int) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__")


class NativeDataset(Dataset):
    """One that workers read without the GIL."""

    _native: _kiln.Dataset

    def __len__(self) -> int:
        return self._native.size()

    def __getitem__(self, index: int) -> Any:
        return tuple(self._native.get(range(self._native.size())[operator.index(index)]))


class Subset(Dataset):
    """Some samples of another dataset, such as those that are held out."""

    def __init__(self, dataset: Any, indices: Iterable[int] | Tensor) -> None:
        self.dataset = dataset
        given = list(indices.tolist() if hasattr(indices, "tolist") else indices)
        if any(isinstance(index, bool) for index in given):  # which would pass for the samples 0 and 1
            raise TypeError("Subset: needs the samples' indices, but got a mask of bools. `nonzero` gives the indices")
        self.indices = [operator.index(index) for index in given]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[self.indices[index]]


class ArrayDataset(NativeDataset):
    """The rows of arrays in .npy or safetensors files, which stay on the disk. A sample has one row of each.

    Give files that hold one array each, or one safetensors file and the `names` of its arrays.
    """

    _native: _kiln.ArrayDataset

    def __init__(self, *paths: Path, names: str | Iterable[str] = ()) -> None:
        picked = names_in(names)
        if picked and len(paths) != 1:
            raise ValueError(f"ArrayDataset: names are for one file, but got {len(paths)}")
        self._native = _kiln.ArrayDataset([encoded(path) for path in paths], picked)

    def rows(self, start: int, stop: int) -> tuple[Tensor, ...]:
        """Rows `start` up to, and without, `stop` of each array, such as a window of a long text's tokens."""
        return tuple(self._native.rows(start, stop))


class ImageFolder(NativeDataset):
    """The pictures in a folder that has a subfolder for each class. A sample is a uint8 picture and its label.

    Hidden files and folders, and files whose extension is not a picture's, are passed over. A picture that cannot be
    read is an error that gives its path.

    transform: applied to each picture last, on several threads at once.
    mode: as for `load_image`.
    size: scale each picture until it just covers this, and cut that out of its middle.
    classes: in the order of their labels, such as another folder's. By default they are the subfolders, sorted.
    """

    _native: _kiln.ImageFolder

    def __init__(
        self,
        root: Path,
        transform: Callable[[Tensor], Any] | None = None,
        *,
        mode: str = "rgb",
        size: int | tuple[int, int] | None = None,
        classes: Iterable[str] = (),
    ) -> None:
        self._transform = transform
        to_tensor = None if transform is None else lambda image: as_tensor(transform(image))
        options = {"mode": mode, "size": size, "classes": [*map(encoded, names_in(classes))]}
        self._adopt(_kiln.ImageFolder(encoded(root), to_tensor, options))

    def _adopt(self, native: _kiln.ImageFolder) -> None:
        classes, samples, passed_over = native.listing()
        self._native = native
        self._classes = [os.fsdecode(name) for name in classes]
        self._samples = tuple((os.fsdecode(path), label) for path, label in samples)
        self._passed_over = [os.fsdecode(path) for path in passed_over]

    @property
    def transform(self) -> Callable[[Tensor], Any] | None:
        """As it was given."""
        return self._transform

    @property
    def classes(self) -> list[str]:
        """The name of each label. A subfolder with no picture is no class."""
        return list(self._classes)

    @property
    def class_to_idx(self) -> dict[str, int]:
        """The label of each name."""
        return {name: label for label, name in enumerate(self._classes)}

    @property
    def samples(self) -> tuple[tuple[str, int], ...]:
        """Each sample's path and label."""
        return self._samples

    @property
    def targets(self) -> list[int]:
        """Each sample's label."""
        return [label for _, label in self._samples]

    @property
    def passed_over(self) -> list[str]:
        """The files that are neither hidden nor samples."""
        return list(self._passed_over)

    def drop_unreadable(self) -> list[str]:
        """Decodes every picture, and leaves out those that fail. Returns their errors. Call it before `batches`."""
        native, errors = self._native.readable_part()
        self._adopt(native)
        return [error.decode(errors="backslashreplace") for error in errors]


def map_tensors(path: Path, names: str | Iterable[str] = ()) -> dict[str, Tensor]:
    """The arrays of a .npy or safetensors file, mapped into memory: the system reads a page when it is first used.

    Writes change only this process's copy. Nothing may shorten or write into the file meanwhile, though `save` may
    replace it. An array whose elements need converting is read instead, if it has at most 64 MiB.
    """
    return _kiln.map_tensors(encoded(path), names_in(names))
