"""The class Tensor."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias, overload

import numpy as np

from . import _dlpack, _indexing, _kiln, _types
from ._operators import Operators
from ._ops import factory, forms
from ._types import DeviceLike, DTypeLike, Ints

# Tensor has methods that hide these names.
_bool: TypeAlias = bool
_float: TypeAlias = float
_int: TypeAlias = int


class HookHandle(NamedTuple):
    """What `Tensor.register_hook` returns: its `remove()` takes the hook away."""

    remove: Callable[[], None]


def _converter(dtype: _types.dtype) -> Callable[[Tensor], Tensor]:
    def method(self: Tensor) -> Tensor:
        return _kiln.to_dtype(self, dtype)

    method.__doc__ = f"This tensor as {dtype.name}."
    return method


def _rebuild(array: np.ndarray[Any, Any], dtype: str, device: str, requires_grad: bool) -> Tensor:
    return factory.tensor(array, requires_grad, dtype=dtype, device=device)


class Tensor(Operators):
    """An array on a device, whose history the tape can record. Make one with `kiln.tensor` or a factory."""

    __module__ = "kiln"
    __slots__ = ("__weakref__",)
    __array_priority__ = 1000  # so that `array + tensor` comes here

    @property
    def shape(self) -> tuple[_int, ...]:
        """The size of each dimension."""
        return _kiln.shape(self)

    @property
    def ndim(self) -> _int:
        """The number of dimensions."""
        return len(_kiln.shape(self))

    @property
    def dtype(self) -> _types.dtype:
        """The type of the elements."""
        return _kiln.dtype_of(self)

    @property
    def device(self) -> _types.device:
        """Where the elements are."""
        return _kiln.device_of(self)

    @property
    def is_cuda(self) -> _bool:
        """Whether this tensor is on a GPU."""
        return self.device.type == "cuda"

    @overload
    def size(self, dim: None = None) -> tuple[_int, ...]: ...
    @overload
    def size(self, dim: _int) -> _int: ...
    def size(self, dim: _int | None = None) -> tuple[_int, ...] | _int:
        """The shape, or the size of one dimension."""
        return self.shape if dim is None else self.shape[self._checked(dim)]

    @overload
    def stride(self, dim: None = None) -> tuple[_int, ...]: ...
    @overload
    def stride(self, dim: _int) -> _int: ...
    def stride(self, dim: _int | None = None) -> tuple[_int, ...] | _int:
        """The steps between neighbours, in elements: along each dimension, or along one."""
        return _kiln.strides(self) if dim is None else _kiln.strides(self)[self._checked(dim)]

    def _checked(self, dim: _int) -> _int:
        if not -self.ndim <= dim < self.ndim:
            raise _kiln.IndexingError(f"dimension {dim} is out of range for a tensor of shape {list(self.shape)}")
        return dim

    def dim(self) -> _int:
        """The number of dimensions."""
        return self.ndim

    def numel(self) -> _int:
        """The number of elements."""
        return math.prod(self.shape)

    def is_contiguous(self) -> _bool:
        """Whether the elements lie in row-major order with no gaps."""
        return _kiln.is_contiguous(self)

    def is_floating_point(self) -> _bool:
        """Whether the dtype is a floating one."""
        return self.dtype.is_floating_point

    def data_ptr(self) -> _int:
        """The first element's address on the tensor's device."""
        return _kiln.data_ptr(self)

    __dlpack__ = _dlpack.to_dlpack
    __dlpack_device__ = _dlpack.dlpack_device

    # Views and conversions

    def view(self, *shape: Ints) -> Tensor:
        """The same elements in another shape, of which one size may be -1; an error if the strides do not allow it."""
        return _kiln.view(self, _types.unpack(shape))

    def reshape(self, *shape: Ints) -> Tensor:
        """A view in another shape where that is possible, else a copy."""
        return _kiln.reshape(self, _types.unpack(shape))

    def permute(self, *dims: Ints) -> Tensor:
        """A view whose dimension i is dimension `dims[i]` of this tensor."""
        return _kiln.permute(self, _types.unpack(dims))

    def expand(self, *sizes: Ints) -> Tensor:
        """Repeats dimensions of size 1, and adds leading ones, with no copy. A size of -1 keeps a dimension."""
        return _kiln.expand(self, _types.unpack(sizes))

    def flip(self, *dims: Ints) -> Tensor:
        """A copy with these dimensions reversed."""
        return _kiln.flip(self, _types.unpack(dims))

    def repeat(self, *repeats: Ints) -> Tensor:
        """Copies side by side, so many along each dimension. More numbers than dimensions add leading ones."""
        return _kiln.repeat(self, _types.unpack(repeats))

    def split(self, split_size: Ints, dim: _int = 0) -> tuple[Tensor, ...]:
        """Views along `dim`: of one size, of which the last may be shorter, or of each of the sizes given."""
        return forms.split(self, split_size, dim)

    t = forms.t

    def view_as(self, other: Tensor) -> Tensor:
        """`view` in the shape of `other`."""
        return self.view(other.shape)

    def expand_as(self, other: Tensor) -> Tensor:
        """`expand` to the shape of `other`."""
        return self.expand(other.shape)

    @property
    def T(self) -> Tensor:
        """A view with the dimensions in reverse order."""
        return self.permute(range(self.ndim - 1, -1, -1))

    @property
    def mT(self) -> Tensor:
        """A view with the last two dimensions exchanged."""
        return self.transpose(-2, -1)

    def contiguous(self) -> Tensor:
        """This tensor if it is contiguous, else a copy that is."""
        return _kiln.contiguous(self)

    def to(
        self,
        *targets: DeviceLike | DTypeLike | Tensor | None,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
        non_blocking: _bool = False,
        copy: _bool = False,
    ) -> Tensor:
        """This tensor on a device, in a dtype, or with both of another tensor; itself if nothing has to change.

        `non_blocking` changes nothing: only a copy to the CPU waits.
        """
        device, dtype = _types.destination(targets, device, dtype)
        result = self if device is None else _kiln.to_device(self, device)
        result = result if dtype is None else _kiln.to_dtype(result, dtype)
        return self.clone() if copy and result is self else result

    def cpu(self) -> Tensor:
        """This tensor on the CPU."""
        return _kiln.to_device(self, "cpu")

    def cuda(self, device: DeviceLike | _int | None = None) -> Tensor:
        """This tensor on a GPU, by default the first."""
        return _kiln.to_device(self, _types.gpu(device))

    double = _converter(_types.dtype.float64)
    float = _converter(_types.dtype.float32)
    half = _converter(_types.dtype.float16)
    bfloat16 = _converter(_types.dtype.bfloat16)
    long = _converter(_types.dtype.int64)
    int = _converter(_types.dtype.int32)
    byte = _converter(_types.dtype.uint8)
    bool = _converter(_types.dtype.bool)

    # Reading on the host waits for the GPU, and is an error inside a compiled step.

    def item(self) -> Any:
        """The only element, as a float, an int or a bool."""
        return _kiln.item(self)

    def numpy(self) -> np.ndarray[Any, Any]:
        """A copy of the elements, from any device. bfloat16, which NumPy lacks, gives float32."""
        array = np.empty(self.shape, "float32" if self.dtype is _types.dtype.bfloat16 else self.dtype.name)
        _kiln.to_buffer(self, array)
        return array

    def tolist(self) -> Any:
        """The elements as nested lists; of a scalar, the number."""
        return self.numpy().tolist()

    def __array__(self, dtype: Any = None, copy: _bool | None = None) -> np.ndarray[Any, Any]:
        if self.requires_grad and _kiln.is_grad_enabled():
            raise _kiln.Error("NumPy would silently cut this tensor's gradient: give it tensor.detach() or .numpy()")
        if copy is False:
            raise ValueError("this conversion always copies; numpy.from_dlpack shares a tensor's elements")
        return np.asarray(self.numpy(), dtype)

    def __bool__(self) -> _bool:
        return bool(self.item())

    def __int__(self) -> _int:
        return int(self.item())

    def __float__(self) -> _float:
        return float(self.item())

    def __index__(self) -> _int:
        if self.is_floating_point() or self.numel() != 1:
            raise TypeError(f"an index needs one integer, but this tensor is {self.dtype.name} {list(self.shape)}")
        return int(self.item())

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification or self.ndim == 0 else str(self)

    def __repr__(self) -> str:
        parts = [_kiln.describe(self).rpartition(" (")[0].replace("\n ", "\n        ")]
        if self.numel() == 0 and self.ndim != 1:
            parts.append(f"size={self.shape}")
        if self.is_cuda:
            parts.append(f"device='{self.device}'")
        if self.dtype is not _types.dtype.float32:
            parts.append(f"dtype={self.dtype}")
        if self.requires_grad:
            parts.append("requires_grad=True")
        return f"tensor({', '.join(parts)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self.numpy(), self.dtype.name, str(self.device), self.requires_grad)

    def __len__(self) -> _int:
        if self.ndim == 0:
            raise TypeError("a tensor of rank 0 has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.unbind() if len(self) else ())

    def __contains__(self, value: Tensor | _float) -> _bool:
        return bool(self.eq(value).any())

    # Gradients

    @property
    def requires_grad(self) -> _bool:
        """Whether the tape tracks this tensor. It can be set on a floating leaf."""
        return _kiln.requires_grad(self)

    @requires_grad.setter
    def requires_grad(self, value: _bool) -> None:
        _kiln.set_requires_grad(self, value)

    def requires_grad_(self, requires_grad: _bool = True) -> Tensor:
        """Sets `requires_grad`, and returns this tensor."""
        return _kiln.set_requires_grad(self, requires_grad)

    @property
    def is_leaf(self) -> _bool:
        """Whether this tensor is not the recorded result of an op."""
        return _kiln.is_leaf(self)

    @property
    def grad(self) -> Tensor | None:
        """What `backward` has accumulated for this leaf. Setting None drops it."""
        return _kiln.get_grad(self)

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        _kiln.set_grad(self, gradient)

    def backward(
        self, gradient: Tensor | None = None, retain_graph: _bool | None = None, create_graph: _bool = False
    ) -> None:
        """Adds this tensor's gradient to the `grad` of each leaf that it depends on.

        `gradient` has this tensor's shape, and may be left out if that has one element. `retain_graph` lets backward
        run again; `create_graph` implies it, and records the gradients' own computation.
        """
        _kiln.backward(self, gradient, retain_graph or False, create_graph)

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> HookHandle:
        """Calls `hook` with this tensor's gradient in each backward pass. A tensor that it returns is used instead."""
        return HookHandle(_kiln.register_hook(self, hook))

    # Writing in place works on any view. The tape records it, but a leaf that requires a gradient needs no_grad.

    def copy_(self, src: Tensor) -> Tensor:
        """Copies `src` in, broadcast to this shape, from any dtype and device."""
        return _kiln.copy_(self, src)

    def fill_(self, value: _float) -> Tensor:
        """Sets every element."""
        return _kiln.fill_(self, value)

    def zero_(self) -> Tensor:
        """Sets every element to 0."""
        return _kiln.fill_(self, 0)

    __getitem__ = _indexing.get_item
    __setitem__ = _indexing.set_item

    def __pos__(self) -> Tensor:
        return self

    def where(self, condition: Tensor, other: Tensor | _float) -> Tensor:
        """This tensor where `condition` holds, else `other`."""
        return _kiln.where(condition, self, other)


_kiln.set_python_types(Tensor, tuple(_types.dtype), _types.dtype, _types.device)
