"""Puts a PyTorch function before kiln's checks. Only a check that is given PyTorch's tensors imports this file.

Tensors cross through DLPack with no copy, so the function sees the very strides and guards that the check laid out.
Each call becomes one entry of kiln's tape, whose rule runs PyTorch's backward pass.
"""

from __future__ import annotations

import contextlib
import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch.utils import dlpack
from torch.utils._python_dispatch import TorchDispatchMode

from . import _kiln
from ._dlpack import from_dlpack
from ._subject import OnLists, Subject, Tensors
from ._tensor import Tensor

TorchTensors: TypeAlias = Sequence[torch.Tensor | None]

_FLOATS = {torch.float64, torch.float32, torch.float16, torch.bfloat16}
_SHARED = _FLOATS | {torch.int64, torch.int32, torch.uint8, torch.bool}
_OF_SIZE = {1: "uint8", 2: "float16", 4: "float32", 8: "float64"}
# The ops by which a function gets a buffer to hand to its own kernel.
_UNSET = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_FILLED = {"clone"} | {form for fill in ("zeros", "ones", "full") for form in (fill, f"{fill}_like", f"new_{fill}")}


def _to_torch(tensor: Tensor) -> torch.Tensor:
    """With the same storage and offset, and a leaf if `tensor` requires a gradient."""
    storage, shape, strides, offset = _kiln.place_in_storage(tensor)
    is_on_cpu = tensor.device.type == "cpu"  # where no stream has to wait, so a bare capsule does, and is faster
    flat = dlpack.from_dlpack(_kiln.to_capsule(storage, None, False, False) if is_on_cpu else storage)
    return flat.as_strided(shape, strides, offset).detach().requires_grad_(tensor.requires_grad)


def _to_kiln(tensor: torch.Tensor) -> Tensor:
    """Untracked. It shares the memory, unless kiln lacks the dtype or the layout."""
    tensor = tensor.detach().to_dense().resolve_neg()
    if tensor._is_zerotensor():  # it has no memory
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if tensor.dtype not in _SHARED:
        tensor = tensor.float() if tensor.is_floating_point() else tensor.long()
    return from_dlpack(dlpack.to_dlpack(tensor) if tensor.is_cpu else tensor)  # type: ignore[attr-defined]


def _caller_line() -> str:
    """The innermost line of the stack that is neither PyTorch's nor this file's."""
    libraries = (os.path.dirname(torch.__file__), __file__)
    frames = traceback.walk_stack(None)
    frame, line = next((frame, line) for frame, line in frames if not frame.f_code.co_filename.startswith(libraries))
    return f"{os.path.basename(frame.f_code.co_filename)}:{line}"


class _GuardedBuffers(TorchDispatchMode):
    """Gives the function its new buffers from the check's own memory, which is poisoned and lies between guards."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or `torch.compile` would run eager code in place of its own

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, torch._ops.OpOverload):
            return func(*args, **kwargs)
        if func.namespace != "aten":
            return self._look_inside(func, args, kwargs)
        result = func(*args, **kwargs)
        name = func.overloadpacket.__name__
        if "out" in kwargs or (name not in _UNSET and name not in _FILLED) or not self._can_hold(result):
            return result
        origin = f"the {name} at {_caller_line()}"
        dtype = _OF_SIZE[result.element_size()]
        buffer = _kiln.guarded_buffer(result.shape, result.stride(), dtype, str(result.device), origin)
        guarded = result.new_empty(0).set_(_to_torch(buffer).untyped_storage(), 0, result.shape, result.stride())
        return guarded if name in _UNSET else guarded.copy_(result)

    @staticmethod
    def _can_hold(tensor: torch.Tensor) -> bool:
        is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_nested
        is_plain = is_plain and tensor.device.type in ("cpu", "cuda") and not tensor.is_quantized
        return is_plain and tensor.numel() > 0 and tensor.dim() <= 8 and tensor.element_size() in _OF_SIZE

    def _look_inside(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Runs a registered op's kernel with this mode still on."""
        devices = {x.device.type for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)}
        if not devices:
            return op(*args, **kwargs)
        key = torch.DispatchKey.CUDA if "cuda" in devices else torch.DispatchKey.CPU
        with self:
            return op.redispatch(torch.DispatchKeySet(key), *args, **kwargs)


def _guards() -> contextlib.AbstractContextManager[Any]:
    return _GuardedBuffers() if _kiln.is_memory_guarded() else contextlib.nullcontext()


def _on_tape(name: str, inputs: Tensors, leaves: TorchTensors, outputs: TorchTensors) -> Tensors:
    """`outputs` as kiln's tensors, which depend on `inputs` as they do on `leaves`."""
    results = [None if y is None else _to_kiln(y) for y in outputs]
    tracked = {i: y for i, y in enumerate(outputs) if y is not None and y.requires_grad}
    sources = {i: x for i, x in enumerate(leaves) if x is not None and x.requires_grad}

    def rule(upstream: Tensors) -> Tensors:
        fed = [(y, g, _to_torch(g)) for y, g in zip(tracked.values(), upstream, strict=True) if g is not None]
        ys, kiln_grads, torch_grads = zip(*fed, strict=True)
        with _guards():
            found = torch.autograd.grad(
                ys, list(sources.values()), torch_grads, True, create_graph=_kiln.is_grad_enabled(), allow_unused=True
            )
        gradients = list(map(dict(zip(sources, found, strict=True)).get, range(len(leaves))))
        return _on_tape(f"{name}'s backward", [*inputs, *kiln_grads], [*leaves, *torch_grads], gradients)

    if tracked and sources and _kiln.is_grad_enabled():
        values = [x for i, x in enumerate(results) if i in tracked and x is not None]
        for i, recorded in zip(tracked, _kiln.record_foreign_call(name, inputs, values, rule), strict=True):
            results[i] = recorded
    return results


class _Around(torch.nn.Module):
    """Runs any function, so that `functional_call` can swap the tensors of a module that it uses."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, function: Callable[[], list[Any]]) -> list[Any]:
        return function()


class TorchSubject(Subject):
    """A function of PyTorch's tensors. A module's parameters and buffers are further inputs."""

    is_foreign = True
    tensor_type = torch.Tensor

    def __init__(self, caller: str, function: Any, given: list[Any], module: Any, names: Sequence[str]) -> None:
        super().__init__(caller, function, given, module, names)
        self._own_count = len(self.values)
        self._buffers = {} if module is None else dict(module.named_buffers())
        self._state = {} if module is None else dict(module.named_parameters()) | self._buffers
        self.names += self._state
        self.values += self._state.values()
        devices = {x.device for x in self.values if isinstance(x, torch.Tensor) and x.is_cuda}
        generators = [torch.default_generator, *(torch.cuda.default_generators[device.index] for device in devices)]
        self._random = [(generator, generator.get_state()) for generator in generators]

    def tensors(self) -> Tensors:
        """One that kiln cannot hold, such as an int8 weight, reaches the function as it was given."""
        tensors: Tensors = [None] * len(self.values)
        for i, x in enumerate(self.values):
            if not isinstance(x, torch.Tensor):
                continue
            if x.dtype in _SHARED and x.layout == torch.strided:
                tensors[i] = _to_kiln(x).requires_grad_(x.requires_grad)
            elif x.requires_grad:
                raise TypeError(
                    f"{self.caller}: {self.names[i]} is {x.dtype} and {x.layout}, whose gradient kiln cannot check"
                )
        return tensors

    def _run(self, function: Callable[..., Any], values: list[Any]) -> list[Any]:
        if self.module is None:
            return self.call(function, values)
        state = {f"module.{name}": x for name, x in zip(self._state, values[self._own_count :], strict=True)}
        return list(torch.func.functional_call(_Around(self.module), state, (lambda: self.call(function, values),)))

    def on_lists(self, function: Callable[..., Any]) -> OnLists:
        def call(tensors: Tensors) -> Tensors:
            leaves = [None if x is None else _to_torch(x) for x in tensors]
            values = [old if x is None else x for x, old in zip(leaves, self.values, strict=True)]
            self._rewind()
            with _guards():
                outputs = self._run(function, values)
            real = [torch.view_as_real(y.resolve_conj()) if y is not None and y.is_complex() else y for y in outputs]
            return _on_tape("the PyTorch function", tensors, leaves, real)

        return call

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """Sets PyTorch's modes as a check sets kiln's. Backward stays on this thread, whose memory is guarded."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._rewind)
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            for device in ("cpu", "cuda"):
                if torch.is_autocast_enabled(device):
                    stack.enter_context(torch.autocast(device, enabled=False))
            backends: tuple[Any, ...] = (torch.backends.cuda.matmul, torch.backends.cudnn)
            for backend in backends:
                stack.callback(setattr, backend, "allow_tf32", backend.allow_tf32)
                backend.allow_tf32 = False
            yield

    def _rewind(self) -> None:
        for generator, state in self._random:
            generator.set_state(state)

    def dtype(self, dtype: Any) -> Any:
        return str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else dtype

    def has_foreign_draws(self) -> bool:
        copies = [None if x is None else x.detach().clone().requires_grad_(x.requires_grad) for x in self.tensors()]
        self.on_lists(self.function)(copies)
        return any(not torch.equal(generator.get_state(), state) for generator, state in self._random)

    def fixed_sizes(self) -> list[int]:
        kept = [
            x for x, own in zip(self.values, self.tensors(), strict=True) if isinstance(x, torch.Tensor) and own is None
        ]
        return [*super().fixed_sizes(), *(size for x in (*self._state.values(), *kept) for size in x.shape)]

    def places_of(self, arguments: Any) -> list[int]:
        return [*super().places_of(arguments), *range(len(self.values) - len(self._buffers), len(self.values))]
