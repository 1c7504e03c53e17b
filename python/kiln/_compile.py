"""compile, for Python functions."""

from __future__ import annotations

import copy
import functools
import inspect
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar, cast, overload

from . import _kiln
from ._ops.functions import CompileStats
from ._tensor import Tensor
from .nn import Module

P = ParamSpec("P")
R = TypeVar("R")

_forms_lock = threading.Lock()


class _Options(NamedTuple):
    rewrite: bool
    overlap: bool
    fixed: bool
    regions: bool


class Compiled(Generic[P, R]):
    """The result of `compile`. Threads that call it take turns."""

    # A compiled module shares its `__dict__` with the module.
    __slots__ = (
        "__dict__",
        "__weakref__",
        "_compiled_attribute",
        "_compiled_forms",
        "_compiled_options",
        "_compiled_plans",
        "_compiled_step",
    )

    def __init__(self, step: Callable[P, R], options: _Options) -> None:
        if not callable(step):
            raise TypeError(f"compile: needs a function but got {type(step).__name__}")
        self._compiled_step: Callable[..., Any] = step
        self._compiled_options = options
        self._compiled_plans = _kiln.Plans(*options)
        self._compiled_forms: list[Any] = [Tensor]  # of the results that a fixed step's traces gave
        self._compiled_attribute: str | None = None

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Runs the step. A result whose backward pass has run inside the step comes back detached."""
        if self._compiled_options.fixed:
            return self._call_fixed(self._by_position(args, kwargs) if kwargs else args)
        result: list[R] = []

        def run(_arguments: object) -> list[Tensor | None]:
            result.append(self._compiled_step(*args, **kwargs))
            return _tensors_in(result, [])

        self._compiled_plans.run(_tensors_in((args, kwargs), []), run)
        return result.pop()

    def _call_fixed(self, arguments: Sequence[Any]) -> R:
        for argument in arguments:
            if argument is not None and not isinstance(argument, Tensor):
                raise TypeError(
                    f"compile: a fixed step takes tensors and None, but got {type(argument).__name__}. "
                    "Pass a value that changes as a tensor, or compile without `fixed`"
                )
        results = self._compiled_plans.run(arguments, self._trace)
        tensors = [result for result in results if result is not None]
        result: R = _fill(self._compiled_forms[len(results) - len(tensors)], iter(tensors))
        return result

    def _trace(self, arguments: list[Tensor | None]) -> list[Tensor | None]:
        """The results' tensors, then Nones that count out the place of their form: each plan may have its own."""
        tensors: list[Tensor | None] = []
        form = _form_of(self._compiled_step(*arguments), tensors)
        with _forms_lock:
            if form not in self._compiled_forms:
                self._compiled_forms.append(form)
        return tensors + [None] * self._compiled_forms.index(form)

    def _by_position(self, args: Any, kwargs: Any) -> Sequence[Any]:
        bound = inspect.signature(getattr(self._compiled_step, "forward", self._compiled_step)).bind(*args, **kwargs)
        if bound.kwargs:  # an argument before them was left out
            bound.apply_defaults()
        if bound.kwargs:
            raise TypeError(f"compile: the step must take {', '.join(bound.kwargs)} by position too")
        return bound.args

    def __set_name__(self, owner: type, name: str) -> None:
        self._compiled_attribute = name

    def __get__(self, instance: object, owner: type | None = None) -> Compiled[..., R]:
        """As a method, it has its own plans for each instance."""
        if instance is None or self._compiled_attribute is None:
            return self
        methods: dict[object, Compiled[..., R]] = vars(instance).setdefault("_kiln_compiled", {})
        key = (id(self), id(instance))  # a copy of the instance has this dict too
        if key not in methods:
            methods[key] = _wrap(types.MethodType(self._compiled_step, instance), self._compiled_options)
        return methods[key]

    def __deepcopy__(self, memo: dict[int, Any]) -> Compiled[P, R]:
        return _wrap(copy.deepcopy(self._compiled_step, memo), self._compiled_options)

    def stats(self) -> CompileStats:
        """How many plans there are, and the size of the one that ran last."""
        return self._compiled_plans.stats()

    def explain(self, measure: bool = False) -> str:
        """A table of the plan that ran last: its kernels, with their shapes and modules, what was fused, and memory.

        With `measure`, each call is timed too, and no tensor is changed. An error before the first call.
        """
        return self._compiled_plans.explain(measure)


class _CompiledModule(Compiled[P, R]):
    """Mixed into a module's own class. The two objects have one `__dict__`, and so the same members and mode."""

    __slots__ = ()

    def __get__(self, instance: object, owner: type | None = None) -> Compiled[..., R]:
        return self

    def __setattr__(self, name: str, value: object) -> None:
        if name in Compiled.__slots__:
            object.__setattr__(self, name, value)
        else:
            setattr(self._compiled_step, name, value)

    def __repr__(self) -> str:
        return f"compile({self._compiled_step!r})"


def _wrap(step: Callable[P, R], options: _Options) -> Compiled[P, R]:
    if isinstance(step, _CompiledModule):
        step = step._compiled_step
    if not isinstance(step, Module):
        function = Compiled(step, options)
        functools.update_wrapper(function, step, updated=())
        return function
    kind = type(step)
    module: Compiled[P, R] = object.__new__(types.new_class(kind.__name__, (_CompiledModule, kind)))
    module.__dict__ = vars(step)
    cast(Any, Compiled).__init__(module, step, options)  # and not the module's own
    return module


@overload
def compile(
    step: Callable[P, R], *, rewrite: bool = True, overlap: bool = True, fixed: bool = False, regions: bool = True
) -> Compiled[P, R]: ...
@overload
def compile(
    *, rewrite: bool = True, overlap: bool = True, fixed: bool = False, regions: bool = True
) -> Callable[[Callable[P, R]], Compiled[P, R]]: ...
def compile(
    step: Callable[P, R] | None = None,
    *,
    rewrite: bool = True,
    overlap: bool = True,
    fixed: bool = False,
    regions: bool = True,
) -> Any:
    """Makes a function, method or module fast, and changes nothing else but its rounding. It is a decorator too.

    Each call runs the step's Python code and lists its ops. Those then run by a plan that is made once, without the
    GIL, and on a GPU as one CUDA graph. Reading a tensor on the host inside the step is an error. A compiled module is
    still that module, with the same parameters under the same names.

    `fixed` is your promise that the Python code would do the same at each call, so it is skipped. Such a step takes
    tensors and None, and returns those, or tuples, lists and dicts of them.

    `rewrite` drops needless calls and fuses others, which may round differently. `overlap` runs small calls beside
    each other on a GPU, which changes no result. `regions` runs a small network as one generated kernel, which adds a
    second or two to the first call.
    """
    if step is None:
        return functools.partial(compile, rewrite=rewrite, overlap=overlap, fixed=fixed, regions=regions)
    return _wrap(step, _Options(rewrite, overlap, fixed, regions))


def _tensors_in(value: Any, found: list[Tensor | None]) -> list[Tensor | None]:
    """Appends the value if it is a tensor, or the tensors in its tuples, lists and dicts."""
    if isinstance(value, Tensor):
        found.append(value)
    elif isinstance(value, (tuple, list, dict)):
        for part in value.values() if isinstance(value, dict) else value:
            _tensors_in(part, found)
    return found


def _form_of(result: Any, tensors: list[Tensor | None]) -> Any:
    """Takes the tensors out of a result. What is left is `Tensor`, None, or a container's type, keys and forms."""
    if result is None:
        return None
    if isinstance(result, Tensor):
        tensors.append(result)
        return Tensor
    if type(result) is dict:
        return dict, tuple(result), [_form_of(part, tensors) for part in result.values()]
    if type(result) in (tuple, list) or (isinstance(result, tuple) and hasattr(result, "_make")):
        return type(result), (), [_form_of(part, tensors) for part in result]
    raise TypeError(
        "compile: a fixed step returns tensors and None, or tuples, lists and dicts of them, "
        f"but got {type(result).__name__}"
    )


def _fill(form: Any, tensors: Iterator[Tensor]) -> Any:
    if form is Tensor:
        return next(tensors)
    if form is None:
        return None
    kind, keys, forms = form
    parts = [_fill(part, tensors) for part in forms]
    return dict(zip(keys, parts, strict=True)) if kind is dict else getattr(kind, "_make", kind)(parts)
