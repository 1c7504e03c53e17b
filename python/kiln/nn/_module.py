"""Module and Parameter."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from .. import _kiln, _types
from .._arguments import checked_state
from .._tensor import Tensor
from .._types import DeviceLike, DTypeLike

M = TypeVar("M", bound="Module")
T = TypeVar("T")


class Parameter(Tensor):
    """A floating leaf that a module registers when it is assigned as an attribute. It shares `data`'s elements."""

    __slots__ = ()

    def __new__(cls, data: Tensor, requires_grad: bool = True) -> Parameter:
        if not isinstance(data, Tensor):
            raise TypeError(f"Parameter: needs a Tensor but got {type(data).__name__}")
        if not data.dtype.is_floating_point:
            raise _kiln.Error(f"Parameter: must be floating but is {data.dtype}: use register_buffer")
        return cls._adopt(data.detach().requires_grad_(requires_grad))

    def __init__(self, data: Tensor, requires_grad: bool = True) -> None:
        pass

    @classmethod
    def _adopt(cls, tensor: Any) -> Parameter:
        tensor.__class__ = cls  # a tensor has one Python object, so no second one may wrap it
        adopted: Parameter = tensor
        return adopted

    def __deepcopy__(self, memo: dict[int, Any]) -> Parameter:
        return type(self)(_copy_of(self), self.requires_grad)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.detach(), self.requires_grad)


class SkippedKeys(NamedTuple):
    """The names that a load with `strict=False` passed over."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Module:
    """A part of a model. Subclass it, assign parameters and modules as attributes, and define `forward`.

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(64, 10)
            self.scale = nn.Parameter(kiln.ones(10))

        def forward(self, x):
            return self.head(x) * self.scale
    """

    # Each member has one owner. Parameters and buffers are in the C++ module behind `_node`, where a built-in layer
    # reads them. Children are Python objects, which several parents may share, and are in `_modules`.
    _node: _kiln.Node
    _modules: dict[str, Module | None]
    _objects: dict[str, Tensor | None]  # keeps each tensor's Python object alive, and so its id and its class
    _unsaved: set[str]

    def __init__(self) -> None:
        vars(self).update(_node=_kiln.Node(), _modules={}, _objects={}, _unsaved=set())

    def _missing_forward(self, *args: Any, **kwargs: Any) -> Any:
        """What a call of the module computes. Subclasses define it."""
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    forward: Callable[..., Any] = _missing_forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs `forward`. Meanwhile errors and `explain` name this module by its path."""
        return self._node.call(self.forward, args, kwargs)

    # Members

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Adds or replaces a parameter. None keeps the place, and is not listed."""
        self._register(name, param, Parameter)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Adds or replaces a tensor that moves with the parameters but is not trained; if `persistent`, it is saved."""
        if isinstance(tensor, Tensor) and tensor.requires_grad:
            raise _kiln.Error(f"register_buffer: {name} requires a gradient: detach it, or make it a Parameter")
        self._register(name, tensor, Tensor)
        (self._unsaved.discard if persistent else self._unsaved.add)(name)

    def add_module(self, name: str, module: Module | None) -> None:
        """Adds or replaces a child."""
        if isinstance(module, Module) and any(below is self for below in module.modules()):
            raise ValueError(f"add_module: {name} holds this module, and so cannot be its child")
        self._register(name, module, Module)
        if module is not None:
            module._set_path(_join(self._node.path(), name))

    def _register(self, name: str, value: Any, kind: type) -> None:
        if not name or "." in name:
            raise KeyError(f"a name must not be empty or hold a dot, but got {name!r}")
        if value is not None and not issubclass(type(value), kind):
            raise TypeError(f"{name!r} must be a {kind.__name__} or None, but got {type(value).__name__}")
        if self._kind_of(name) is kind:
            old = self._modules[name] if kind is Module else self._node.get(name)
            if old is value:  # as `self.count += 1` does
                return
            if old is not None:
                _kiln.forbid_if_fixed(f"replacing {name} (write into it with copy_)")
        elif hasattr(self, name):
            raise KeyError(f"the name {name!r} is taken in this module")
        if kind is Module:
            self._modules[name] = value
        else:
            self._node.set(name, value, kind is Parameter)
            self._objects[name] = value
        self._node.touch()

    def _set_path(self, path: str) -> None:
        for name, module in self.named_modules(prefix=path):
            module._node.set_path(name)

    def _kind_of(self, name: str) -> type | None:
        """Module, Parameter or, for a buffer, Tensor; None if there is no such member."""
        if name in vars(self).get("_modules", ()):
            return Module
        if name not in vars(self).get("_objects", ()):  # which saves a plain attribute a call
            return None
        return Parameter if self._node.is_parameter(name) else Tensor

    def __getattr__(self, name: str) -> Any:
        if "_node" not in vars(self):
            raise AttributeError(f"{type(self).__name__}.__init__ must call super().__init__() first")
        if name in self._modules:
            self._node.watch()
            return self._modules[name]
        if name not in self._objects:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return self._node.get(name)

    def __setattr__(self, name: str, value: Any) -> None:
        kind = self._kind_of(name)
        if kind is None and not isinstance(value, (Parameter, Module)):
            object.__setattr__(self, name, value)
        elif kind is Tensor:
            self.register_buffer(name, value, name not in self._unsaved)
        else:
            vars(self).pop(name, None)  # a plain attribute, such as a None, gives way
            is_parameter = isinstance(value, Parameter) if kind is None else kind is Parameter
            (self.register_parameter if is_parameter else self.add_module)(name, value)

    def __delattr__(self, name: str) -> None:
        if self._kind_of(name) is None:
            object.__delattr__(self, name)
        else:
            setattr(self, name, None)
            self._modules.pop(name, None)
            self._objects.pop(name, None)
            self._node.remove(name)

    def __dir__(self) -> Iterable[str]:
        return [*super().__dir__(), *self._node.tensors(True), *self._node.tensors(False), *self._modules]

    # Walking the tree

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """The modules directly below this one, each once, with their names."""
        self._node.watch()
        return _without_repeats((name, child) for name, child in self._modules.items() if child is not None)

    def children(self) -> Iterator[Module]:
        """The same, without names."""
        return (child for _, child in self.named_children())

    def named_modules(self, *, prefix: str = "") -> Iterator[tuple[str, Module]]:
        """This module and all below it, each once, with their dotted names."""
        return _without_repeats(self._walk(prefix))

    def modules(self) -> Iterator[Module]:
        """The same, without names."""
        return (module for _, module in self.named_modules())

    def named_parameters(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Parameter]]:
        """This module's parameters, then each child's. A tied one is listed once, with the first of its names."""
        return _without_repeats(self._members(True, prefix, recurse))

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """The same, without names."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def named_buffers(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Tensor]]:
        """The buffers, as `named_parameters` lists parameters."""
        return _without_repeats(self._members(False, prefix, recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """The same, without names."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def parameter_count(self) -> int:
        """The number of elements in `parameters()`."""
        return sum(parameter.numel() for parameter in self.parameters())

    def apply(self: M, fn: Callable[[Module], object]) -> M:
        """Calls `fn` on each module, children before their parent."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def _walk(self, prefix: str = "") -> Iterator[tuple[str, Module]]:
        self._node.watch()
        yield prefix, self
        for name, child in self._modules.items():
            if child is not None:
                yield from child._walk(_join(prefix, name))

    def _members(self, parameters: bool, prefix: str, recurse: bool) -> Iterator[tuple[str, Any]]:
        for name, tensor in self._node.tensors(parameters).items():
            if tensor is not None:
                yield _join(prefix, name), tensor
        for name, child in self._modules.items():
            if recurse and child is not None:
                yield from child._members(parameters, _join(prefix, name), recurse)

    def _entries(self, only_saved: bool) -> list[tuple[str, Tensor, bool]]:
        """Each tensor under all its names, and whether it is a parameter."""
        return [
            (_join(path, name), tensor, is_parameter)
            for path, module in self._walk()
            for is_parameter in (True, False)
            for name, tensor in module._node.tensors(is_parameter).items()
            if tensor is not None and not (only_saved and not is_parameter and name in module._unsaved)
        ]

    def _mirror(self, only_saved: bool = False) -> _kiln.Mirror:
        return _kiln.mirror(self._entries(only_saved))

    # State

    def state_dict(self) -> dict[str, Tensor]:
        """Parameters and buffers under all their names. The tensors are detached, and share the module's elements."""
        return {name: tensor.detach() for name, tensor, _ in self._entries(only_saved=True)}

    def load_state_dict(self, state_dict: Mapping[str, Tensor], strict: bool = True) -> SkippedKeys:
        """Copies the entries in, in place, from any dtype and device.

        If some are missing, unexpected or misshapen, the error lists them, and nothing changes. Without `strict`,
        missing and unexpected ones are passed over and returned.
        """
        state, entries = checked_state("load_state_dict", state_dict), self._entries(only_saved=True)
        names = dict.fromkeys(name for name, _, _ in entries)
        counts = {n.removesuffix("running_mean") + "num_batches_tracked" for n in names if n.endswith("running_mean")}
        skipped = SkippedKeys(
            [n for n in names if n not in state and n not in counts], [n for n in state if n not in names]
        )
        if not strict:
            entries = [entry for entry in entries if entry[0] in state]
            state = {name: tensor for name, tensor in state.items() if name in names}
        _kiln.mirror(entries).load_state_dict(state)
        return skipped

    def to(
        self: M,
        *targets: DeviceLike | DTypeLike | Tensor | None,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
        non_blocking: bool = False,
    ) -> M:
        """Moves parameters, gradients and buffers to a device, converts the floating ones to a dtype, or both.

        It takes what `Tensor.to` does. Each stays the same tensor, so optimizers and ties keep working.
        """
        device, dtype = _types.destination(targets, device, dtype)
        place = None if device is None else _types.device(device)  # a wrong name must fail before the dtype changes
        if dtype is not None:
            self._mirror().to_dtype(dtype)
        if place is not None:
            self._mirror().to_device(place)
        return self

    def to_channels_last(self: M) -> M:
        """Lays the tensors of rank 4 out channels-last. Convolutions of channels-last images then copy no weights."""
        self._mirror().to_channels_last()
        return self

    def cpu(self: M) -> M:
        """`to("cpu")`."""
        return self.to("cpu")

    def cuda(self: M, device: DeviceLike | int | None = None) -> M:
        """`to` a GPU, by default the first."""
        return self.to(_types.gpu(device))

    def double(self: M) -> M:
        """`to(kiln.float64)`."""
        return self.to(_types.dtype.float64)

    def float(self: M) -> M:
        """`to(kiln.float32)`."""
        return self.to(_types.dtype.float32)

    def half(self: M) -> M:
        """`to(kiln.float16)`."""
        return self.to(_types.dtype.float16)

    def bfloat16(self: M) -> M:
        """`to(kiln.bfloat16)`."""
        return self.to(_types.dtype.bfloat16)

    # Training

    @property
    def training(self) -> bool:
        """Whether this module is in training mode, as it starts."""
        return self._node.is_training()

    @training.setter
    def training(self, mode: bool) -> None:
        self._node.train(mode)

    def train(self: M, mode: bool = True) -> M:
        """Puts this module and all below it in training mode, or takes them out of it."""
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self: M) -> M:
        """`train(False)`."""
        return self.train(False)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the parameters' gradients, or without `set_to_none` fills them with zeros."""
        for parameter in self.parameters():
            if set_to_none:
                parameter.grad = None
            elif (gradient := parameter.grad) is not None:
                gradient.detach().fill_(0)

    def requires_grad_(self: M, requires_grad: bool = True) -> M:
        """Unfreezes or freezes all parameters."""
        self._mirror().requires_grad_(requires_grad)
        return self

    # Copying and printing

    def _fresh_node(self) -> _kiln.Node:
        return _kiln.Node()

    def __deepcopy__(self: M, memo: dict[int, Any]) -> M:
        twin = memo[id(self)] = object.__new__(type(self))
        for buffer in self._node.tensors(False).values():
            if buffer is not None and id(buffer) not in memo:
                memo[id(buffer)] = _copy_of(buffer)
        vars(twin).update(copy.deepcopy({key: value for key, value in vars(self).items() if key != "_node"}, memo))
        node = vars(twin)["_node"] = self._fresh_node()
        node.set_path(self._node.path())
        twin.training = self.training
        for name in [*node.tensors(True), *node.tensors(False)]:  # a layer's own, which this one may have lost
            node.remove(name)
        for is_parameter in (True, False):
            for name, tensor in self._node.tensors(is_parameter).items():
                node.set(name, copy.deepcopy(tensor, memo), is_parameter)
        return twin

    def __reduce__(self) -> str:
        raise TypeError("a module cannot be pickled or copied shallowly: save its state_dict(), or use copy.deepcopy")

    def extra_repr(self) -> str:
        """The options that `repr` prints after this module's type."""
        return self._node.extra_repr()

    def __repr__(self) -> str:
        options = self.extra_repr()
        if not self._modules:
            return f"{type(self).__name__}({options})"
        lines = [options] * bool(options) + [f"({name}): {child!r}" for name, child in self._modules.items()]
        return f"{type(self).__name__}(\n  " + "\n".join(lines).replace("\n", "\n  ") + "\n)"


def _copy_of(tensor: Tensor) -> Tensor:
    """Keeps the layout, which `clone` does not."""
    source = tensor.detach()
    order = sorted(range(source.ndim), key=_kiln.strides(source).__getitem__, reverse=True)
    return source.permute(order).clone().permute([order.index(dim) for dim in range(source.ndim)])


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _without_repeats(entries: Iterable[tuple[str, T]]) -> Iterator[tuple[str, T]]:
    first: dict[int, tuple[str, T]] = {}
    for entry in entries:
        first.setdefault(id(entry[1]), entry)
    return iter(first.values())
