"""compile, for Python functions."""

from __future__ import annotations

import copy
import functools
import inspect
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar, overload

from . import _kiln
from ._tensor import Tensor

P = ParamSpec("P")
R = TypeVar("R")

_forms_lock = threading.Lock()


class CompileStats(NamedTuple):
    """What a compiled step holds."""

    plans: int
    """Kept now."""
    traces: int
    """Made so far."""
    calls: int
    """Op calls in the plan that ran last."""
    planned_bytes: int
    """That plan's memory, most of which it shares with the others."""
    is_graph: bool
    """Whether it replays as one CUDA graph."""
    lanes: int
    """How many of its calls can run at once."""


class Compiled(Generic[P, R]):
    """The result of `compile`. Threads that call it take turns."""

    def __init__(self, step: Callable[P, R], rewrite: bool, overlap: bool) -> None:
        if not callable(step):
            raise TypeError(f"compile: needs a function but got {type(step).__name__}")
        functools.update_wrapper(self, step, updated=())
        self._step: Callable[..., Any] = step
        self._options = (rewrite, overlap)
        self._plans = _kiln.Plans(rewrite, overlap)
        self._forms: list[Any] = [Tensor]  # of the results that traces gave
        self._attribute: str | None = None

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Runs the step. Its results are detached, and later calls do not overwrite them."""
        arguments: Sequence[Any] = self._by_position(args, kwargs) if kwargs else args
        for argument in arguments:
            if argument is not None and not isinstance(argument, Tensor):
                raise TypeError(
                    f"compile: a step takes tensors and None, but got {type(argument).__name__}. "
                    "Pass a value that changes as a tensor, and let the step capture one that does not"
                )
        results = self._plans.run(arguments, self._trace)
        tensors = [result for result in results if result is not None]
        result: R = _fill(self._forms[len(results) - len(tensors)], iter(tensors))
        return result

    def _trace(self, arguments: list[Tensor | None]) -> list[Tensor | None]:
        """The results' tensors, then Nones that count out the place of their form: each plan may have its own."""
        tensors: list[Tensor | None] = []
        form = _form_of(self._step(*arguments), tensors)
        with _forms_lock:
            if form not in self._forms:
                self._forms.append(form)
        return tensors + [None] * self._forms.index(form)

    def _by_position(self, args: Any, kwargs: Any) -> Sequence[Any]:
        bound = inspect.signature(getattr(self._step, "forward", self._step)).bind(*args, **kwargs)
        if bound.kwargs:  # an argument before them was left out
            bound.apply_defaults()
        if bound.kwargs:
            raise TypeError(f"compile: the step must take {', '.join(bound.kwargs)} by position too")
        return bound.args

    def __set_name__(self, owner: type, name: str) -> None:
        self._attribute = name

    def __get__(self, instance: object, owner: type | None = None) -> Compiled[..., R]:
        """As a method, it has its own plans for each instance."""
        if instance is None or self._attribute is None:
            return self
        methods: dict[object, Compiled[..., R]] = vars(instance).setdefault("_kiln_compiled", {})
        key = (id(self), id(instance))  # a copy of the instance has this dict too
        if key not in methods:
            methods[key] = Compiled(types.MethodType(self._step, instance), *self._options)
        return methods[key]

    def __deepcopy__(self, memo: dict[int, Any]) -> Compiled[P, R]:
        return Compiled(copy.deepcopy(self._step, memo), *self._options)

    def stats(self) -> CompileStats:
        """How many plans there are, and the size of the one that ran last."""
        return CompileStats(*self._plans.stats())

    def explain(self, measure: bool = False) -> str:
        """A table of the plan that ran last: its kernels, with their shapes and modules, what was fused, and memory.

        With `measure`, each call is timed too, and no tensor is changed. An error before the first call.
        """
        return self._plans.explain(measure)


@overload
def compile(step: Callable[P, R], *, rewrite: bool = True, overlap: bool = True) -> Compiled[P, R]: ...
@overload
def compile(*, rewrite: bool = True, overlap: bool = True) -> Callable[[Callable[P, R]], Compiled[P, R]]: ...
def compile(step: Callable[P, R] | None = None, *, rewrite: bool = True, overlap: bool = True) -> Any:
    """Makes a function, method or module fast. It also works as a decorator.

    The step is traced once for each signature of its arguments, and then replayed without the GIL, on a GPU as one
    CUDA graph. It takes tensors and None, and returns those, or tuples, lists and dicts of them.

    Training mode, grad mode, a module's members, frozen or moved parameters, gradients, the learning rate and the
    random sequence behave as in an eager step. Any other Python value that it reads is frozen at its trace, and its
    Python code does not run again. Reading a tensor on the host inside it is an error.

    `rewrite` drops needless calls and fuses others, which may round differently. `overlap` runs small calls beside
    each other on a GPU, which changes no result.
    """
    if step is None:
        return functools.partial(compile, rewrite=rewrite, overlap=overlap)
    return Compiled(step, rewrite, overlap)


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
        f"compile: a step returns tensors and None, or tuples, lists and dicts of them, but got {type(result).__name__}"
    )


def _fill(form: Any, tensors: Iterator[Tensor]) -> Any:
    if form is Tensor:
        return next(tensors)
    if form is None:
        return None
    kind, keys, forms = form
    parts = [_fill(part, tensors) for part in forms]
    return dict(zip(keys, parts, strict=True)) if kind is dict else getattr(kind, "_make", kind)(parts)
