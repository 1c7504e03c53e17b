"""A function with a backward rule of its own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import _kiln
from .._modes import no_grad
from .._nested import tensors_in
from .._ops.functions import is_grad_enabled, zeros
from .._tensor import Tensor

__all__ = ["Function", "FunctionCtx", "once_differentiable"]


class FunctionCtx:
    """What `forward` hands on to `backward`: tensors through `save_for_backward`, and anything else as an attribute."""

    needs_input_grad: tuple[bool, ...]
    """For each argument of `apply`, whether its gradient is wanted."""

    def __init__(self, name: str, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self._notes = _Notes(name)  # one name, so that all others are the user's

    if TYPE_CHECKING:  # it takes any attribute

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keeps tensors for `saved_tensors`. Writing one in place before `backward` is then an error.

        A second derivative passes through those that are inputs or outputs. It takes any other for a constant.
        """
        self._notes.to_save = self._notes.checked("save_for_backward", tensors)

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        """In `backward`, what `save_for_backward` was given."""
        if self._notes.saved is None:
            raise _kiln.Error(f"{self._notes.name}: saved_tensors can be read only while backward runs")
        return self._notes.saved

    def mark_non_differentiable(self, *outputs: Tensor) -> None:
        """Says that these outputs have no gradient. `backward` still takes an argument for each."""
        self._notes.constant = self._notes.checked("mark_non_differentiable", outputs)

    def mark_dirty(self, *inputs: Tensor) -> None:
        """Says that `forward` wrote these inputs in place. It must return them too."""
        self._notes.dirty = self._notes.checked("mark_dirty", inputs)

    def set_materialize_grads(self, value: bool) -> None:
        """With False, `backward` gets None in place of zeros for an output to which no gradient came."""
        self._notes.fills_gradients = value


class _Notes:
    """What a context has been told."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.to_save: Sequence[Tensor | None] = ()
        self.constant: Sequence[Tensor | None] = ()
        self.dirty: Sequence[Tensor | None] = ()
        self.fills_gradients = True
        self.saved: tuple[Tensor | None, ...] | None = None

    def checked(self, method: str, values: Sequence[Any]) -> Sequence[Tensor | None]:
        for index, value in enumerate(values):
            if value is not None and not isinstance(value, Tensor):
                raise TypeError(
                    f"{self.name}: {method} takes tensors, but argument {index} is a {type(value).__name__}"
                )
        return values


class Function:
    """A function with a backward rule of its own. Subclass it, define two static methods, and call `apply`.

    class Cube(kiln.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            return grad * 3 * x**2

    `forward` runs under `no_grad`, and returns a tensor or a tuple. `backward` takes a gradient for each output, and
    returns a gradient or None for each argument. With a static `setup_context(ctx, inputs, output)`, `forward` takes
    no `ctx`.
    """

    forward: Callable[..., Any]
    backward: Callable[..., Any]
    setup_context: Callable[..., Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"call {type(self).__name__}.apply(...), not an instance of it")

    @classmethod
    def apply(cls, *args: Any) -> Any:
        """Runs `forward`, and records `backward` on the tape if an argument requires a gradient."""
        name, records = cls.__name__, is_grad_enabled()
        if not hasattr(cls, "forward"):
            raise NotImplementedError(f"{name} has no forward method")
        inputs = [value if isinstance(value, Tensor) else None for value in args]
        for index, value in enumerate(args):
            if records and inputs[index] is None and any(inner.requires_grad for inner in tensors_in(value)):
                raise _kiln.Error(
                    f"{name}: argument {index} holds a tensor that requires a gradient, which it would not get. "
                    "Pass that as an argument of its own, or detach it"
                )
        ctx = FunctionCtx(name, tuple(x is not None and x.requires_grad for x in inputs))
        tracked = [(i, x, _kiln.write_count(x)) for i, x in enumerate(inputs) if x is not None and x.requires_grad]
        with no_grad():
            if cls.setup_context is None:
                result = cls.forward(ctx, *args)
            else:
                result = cls.forward(*args)
                cls.setup_context(ctx, args, result)
        if not (records and tracked):
            return _like(result, [_untracked(value) for value in _listed(result)])
        for index, x, count in tracked:
            if _kiln.write_count(x) != count and _place_of(x, ctx._notes.dirty) is None:
                raise _kiln.Error(
                    f"{name}: forward wrote into argument {index}. Say so with ctx.mark_dirty, or clone it"
                )
        return _like(result, _record(cls, ctx, inputs, _listed(result)))


def _listed(result: Any) -> list[Any]:
    return list(result) if isinstance(result, tuple) else [result]


def _like(result: Any, outputs: list[Any]) -> Any:
    return tuple(outputs) if isinstance(result, tuple) else outputs[0]


def _untracked(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) and value.requires_grad else value


def _place_of(tensor: Tensor | None, values: Sequence[Any]) -> int | None:
    return next((index for index, value in enumerate(values) if value is tensor), None)


class _Kept(NamedTuple):
    """A saved tensor that the tape keeps, and so checks and frees. The tape's outputs go on after the function's."""

    is_output: bool
    place: int
    is_constant: bool


def _record(function: type[Function], ctx: FunctionCtx, inputs: list[Tensor | None], outputs: list[Any]) -> list[Any]:
    """Makes the tape entry, and gives the outputs that lead to it."""
    notes = ctx._notes
    for index, value in enumerate(outputs):
        if not isinstance(value, Tensor) and any(x.dtype.is_floating_point for x in tensors_in(value)):
            raise TypeError(
                f"{notes.name}: output {index} is a {type(value).__name__} that holds tensors, which would have no "
                "gradient. Return them in one flat tuple"
            )
    tensors = [value for value in outputs if isinstance(value, Tensor)]
    if any(_place_of(x, tensors) is None for x in notes.constant):
        raise _kiln.Error(f"{notes.name}: mark_non_differentiable was given a tensor that forward does not return")
    if any(_place_of(x, tensors) is None or _place_of(x, inputs) is None for x in notes.dirty):
        raise _kiln.Error(f"{notes.name}: mark_dirty takes only arguments that forward also returns")
    if not tensors:
        return outputs

    is_constant = [_place_of(x, notes.constant) is not None for x in tensors]
    is_dirty = [_place_of(x, notes.dirty) is not None for x in tensors]
    on_tape = [x.detach().clone() if dirty else x.detach() for x, dirty in zip(tensors, is_dirty, strict=True)]
    saved: list[_Kept | Tensor | None] = []
    for x in notes.to_save:
        as_input, as_output = _place_of(x, inputs), _place_of(x, tensors)
        if as_output is not None and (as_input is None or is_dirty[as_output]):
            saved.append(_Kept(True, as_output, is_constant[as_output]))
        elif x is not None and as_input is not None:
            saved.append(_Kept(False, as_input, False))
        elif x is None or x.requires_grad:  # such a tensor has a history of its own, which backward may want
            saved.append(x)
        else:
            saved.append(_Kept(True, len(on_tape), True))
            on_tape.append(x)
    notes.to_save = notes.constant = notes.dirty = ()  # the tape holds `ctx`, which so must hold no output

    keeps = [(kept.is_output, kept.place) for kept in saved if isinstance(kept, _Kept)]
    rule = _Rule(function, ctx, inputs, outputs, saved)
    recorded = _kiln.record_function(notes.name, inputs, on_tape, keeps, len(tensors), notes.fills_gradients, rule)
    for index, x in enumerate(tensors):
        result = recorded[index].detach() if is_constant[index] else recorded[index]
        recorded[index] = x.copy_(result) if is_dirty[index] else result
    results = iter(recorded)
    return [next(results) if isinstance(value, Tensor) else value for value in outputs]


class _Rule:
    """`backward` as the tape calls it."""

    def __init__(
        self,
        function: type[Function],
        ctx: FunctionCtx,
        inputs: list[Tensor | None],
        outputs: list[Any],
        saved: list[_Kept | Tensor | None],
    ) -> None:
        self.function, self.ctx, self.saved = function, ctx, saved
        self.shapes = [None if x is None else x.shape for x in inputs]
        self.is_tensor = [isinstance(value, Tensor) for value in outputs]

    def __call__(self, grads: list[Tensor | None], kept: list[Tensor], needs: list[bool]) -> list[Tensor | None]:
        ctx, notes = self.ctx, self.ctx._notes
        if not hasattr(self.function, "backward"):
            raise _kiln.Error(f"{notes.name}: has no backward rule, so it cannot be differentiated")
        from_tape, upstream = iter(kept), iter(grads)
        before = notes.saved, ctx.needs_input_grad
        notes.saved = tuple(
            x if not isinstance(x, _Kept) else next(from_tape).detach() if x.is_constant else next(from_tape)
            for x in self.saved
        )
        ctx.needs_input_grad = tuple(needs)
        try:
            result = self.function.backward(ctx, *(next(upstream) if given else None for given in self.is_tensor))
        finally:
            notes.saved, ctx.needs_input_grad = before
        results, count = list(result) if isinstance(result, (tuple, list)) else [result], len(self.shapes)
        if len(results) < count or any(extra is not None for extra in results[count:]):
            raise _kiln.Error(
                f"{notes.name}: backward must return a gradient or None for each of the {count} arguments of forward, "
                f"but returned {len(results)}"
            )
        return [self.checked(index, results[index], needs[index]) for index in range(count)]

    def checked(self, index: int, gradient: Any, is_needed: bool) -> Tensor | None:
        """The gradient in its argument's shape, summed over the dimensions along which that was broadcast."""
        if gradient is None:
            return None
        name, shape = self.ctx._notes.name, self.shapes[index]
        if not isinstance(gradient, Tensor):
            raise TypeError(f"{name}: gradient {index} must be a Tensor or None, but is a {type(gradient).__name__}")
        if shape is None:
            raise _kiln.Error(f"{name}: backward gave a gradient for argument {index}, which is not a tensor")
        if not is_needed:
            return None
        sizes = zip(reversed(shape), reversed(gradient.shape), strict=False)
        if gradient.ndim < len(shape) or any(size not in (1, given) for size, given in sizes):
            raise _kiln.Error(
                f"{name}: backward gave a gradient of shape {list(gradient.shape)} for argument {index}, "
                f"whose shape is {list(shape)}"
            )
        return gradient if gradient.shape == shape else gradient.sum_to_size(shape)


class _SecondDerivative(Function):
    """Passes on a gradient, and refuses to be differentiated by anything that it may depend on."""

    @staticmethod
    def forward(ctx: FunctionCtx, name: str, gradient: Tensor, *sources: Any) -> Tensor:
        ctx.name = name
        return gradient

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> None:
        raise _kiln.Error(f"{ctx.name}: has no backward rule for a second derivative: it is once_differentiable")


def once_differentiable(backward: Callable[..., Any]) -> Callable[..., Any]:
    """For a `backward` that the tape cannot follow: it runs under `no_grad`, and a second derivative is an error."""

    @functools.wraps(backward)
    def wrapper(ctx: FunctionCtx, *grads: Any) -> Any:
        with no_grad():
            result = backward(ctx, *grads)
        if not is_grad_enabled():
            return result
        sources = (*grads, *ctx.saved_tensors, zeros((), requires_grad=True))  # the last, in case no other is tracked
        return tuple(
            _SecondDerivative.apply(ctx._notes.name, value, *sources) if isinstance(value, Tensor) else value
            for value in (result if isinstance(result, (tuple, list)) else [result])
        )

    return wrapper
