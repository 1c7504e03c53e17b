"""Passes over tensors or a dataset."""

import atexit
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from . import _kiln
from ._datasets import NativeDataset, Subset
from ._ops.factory import as_tensor
from ._tensor import Tensor
from ._types import DeviceLike

_open_passes: weakref.WeakSet[_kiln.BatchCursor] = weakref.WeakSet()


@atexit.register
def _stop_workers() -> None:
    """Later, a worker that asked for the GIL would never return."""
    for cursor in list(_open_passes):
        cursor.close()


class _SampleForm:
    """Turns samples into lists of tensors, and gives a batch the form that they had."""

    def __init__(self) -> None:
        self.is_single = False
        self.keys: tuple[Any, ...] = ()

    def tensors_of(self, sample: Any) -> list[Tensor]:
        if isinstance(sample, Mapping):
            self.keys = self.keys or tuple(sample)
            if set(sample) != set(self.keys):
                raise ValueError(f"batches: one sample has the keys {list(self.keys)}, and another {list(sample)}")
            sample = [sample[key] for key in self.keys]
        elif not isinstance(sample, (tuple, list)):
            self.is_single, sample = True, [sample]
        return [as_tensor(part) for part in sample]

    def batch_of(self, tensors: list[Tensor]) -> Any:
        if self.keys:
            return dict(zip(self.keys, tensors, strict=True))
        return tensors[0] if self.is_single else tuple(tensors)


def _is_unchanged(dataset: Any, base: Any) -> bool:
    return all(getattr(type(dataset), name, None) is getattr(base, name) for name in ("__len__", "__getitem__"))


def _native_dataset(dataset: Any, form: _SampleForm) -> _kiln.Dataset:
    if _is_unchanged(dataset, NativeDataset):
        native: _kiln.Dataset = dataset._native
        return native
    if _is_unchanged(dataset, Subset):
        return _kiln.subset(_native_dataset(dataset.dataset, form), dataset.indices)
    if isinstance(dataset, (str, bytes, Mapping)) or not all(hasattr(dataset, n) for n in ("__len__", "__getitem__")):
        raise TypeError(f"batches: needs tensors, or a dataset with __len__ and __getitem__, but got {type(dataset)}")

    def get(index: int) -> list[Tensor]:
        try:
            return form.tensors_of(dataset[index])
        except Exception as error:
            vars(error).setdefault("__notes__", []).append(f"batches: this was sample {index}")
            raise

    return _kiln.python_dataset(len(dataset), get)


class Batches:
    """What `batches` returns. Each loop over it is a pass. As a part of a `Checkpoint`, it resumes inside a pass."""

    def __init__(self, native: _kiln.Batches, form: _SampleForm) -> None:
        self._native, self._form = native, form

    def __len__(self) -> int:
        return self._native.size()

    def __iter__(self) -> Iterator[Any]:
        cursor = _kiln.BatchCursor(self._native)
        _open_passes.add(cursor)
        try:
            while tensors := cursor.next():
                yield self._form.batch_of(tensors)
        finally:
            cursor.close()

    def epoch(self) -> int:
        """How many passes ran to their end."""
        return self._native.epoch()


def batches(
    *data: Any,
    size: int = 1,
    shuffle: bool = False,
    drop_last: bool = False,
    num_workers: int = 0,
    prefetch: int = 2,
    device: DeviceLike | None = None,
    buckets: Sequence[int] = (),
    pad_values: Sequence[float | None] = (),
) -> Batches:
    """Batches of one dataset, or of the rows of some tensors: `for x, y in batches(dataset, size=64)`.

    size: rows in a batch.
    shuffle: take them in a new random order on each pass.
    drop_last: leave out a last batch that would be smaller.
    num_workers: threads that load batches ahead. Their number changes no batch.
    prefetch: how many batches they keep ready.
    device: where to put the batches, if not where the data is.
    buckets: rising lengths. A dataset's tensor that is padded grows along its first dimension to the least of them
        that holds the batch's longest. With none, it grows to the longest.
    pad_values: for each tensor of a sample, the value to pad it with, or None. With `buckets`, the default is 0 for
        the first.
    """
    options = {name: value for name, value in locals().items() if name != "data"}
    form = _SampleForm()
    dataset, tensors = None, []
    if len(data) == 1 and not isinstance(data[0], Tensor):
        # A tuple of tensors would pass for a dataset of as many samples.
        if isinstance(data[0], tuple):
            raise TypeError("batches: give each tensor as an argument of its own, as in batches(x, y), and no tuple")
        dataset = _native_dataset(data[0], form)
    elif all(isinstance(part, Tensor) for part in data):
        tensors, form.is_single = list(data), len(data) == 1
    else:
        kinds = ", ".join(type(part).__name__ for part in data)
        raise TypeError(f"batches: needs one dataset or some kiln tensors, and then keywords, but got {kinds}")
    return Batches(_kiln.Batches(dataset, tensors, options), form)
