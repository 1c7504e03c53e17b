"""Derivatives of functions, as in `torch.autograd.functional`.

`inputs` is a tensor or a tuple of them, which `func` takes as its arguments, and it returns a tensor or a tuple. Each
function here calls it once, and changes no `Tensor.grad`. With `create_graph` the results can be differentiated again.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from . import _kiln
from ._tensor import Tensor

Tensors: TypeAlias = Tensor | Sequence[Tensor]


def _as_list(name: str, what: str, tensors: Any) -> list[Tensor]:
    items = list(tensors) if isinstance(tensors, (tuple, list)) else [tensors]
    for item in items:
        if not isinstance(item, Tensor):
            raise TypeError(f"{name}: {what} must be a Tensor or a tuple of them, but has a {type(item).__name__}")
    return items


class _OnLists:
    """`func` as the extension calls it. It remembers which of the inputs and the outputs were single tensors."""

    def __init__(self, name: str, func: Callable[..., Tensors], inputs: Tensors, gives_one: bool = False) -> None:
        self.name, self.func, self.gives_one = name, func, gives_one
        self.inputs, self.takes_one = _as_list(name, "inputs", inputs), isinstance(inputs, Tensor)

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        outputs = self.func(*inputs)
        if self.gives_one and not isinstance(outputs, Tensor):
            raise TypeError(f"{self.name}: the function must return one Tensor, not a {type(outputs).__name__}")
        self.gives_one = isinstance(outputs, Tensor)
        return _as_list(self.name, "the function's result", outputs)

    def like_inputs(self, items: Sequence[Any]) -> Any:
        return items[0] if self.takes_one else tuple(items)

    def like_outputs(self, items: Sequence[Any]) -> Any:
        return items[0] if self.gives_one else tuple(items)


def _is_forward(name: str, strategy: str) -> bool:
    if strategy not in ("reverse-mode", "forward-mode"):
        raise ValueError(f'{name}: strategy must be "reverse-mode" or "forward-mode", but is {strategy!r}')
    return strategy == "forward-mode"


def vjp(
    func: Callable[..., Tensors], inputs: Tensors, v: Tensors | None = None, create_graph: bool = False
) -> tuple[Any, Any]:
    """The outputs, and `v` times the Jacobian. `v` is like the outputs, and may be left out for single numbers."""
    call = _OnLists("vjp", func, inputs)
    outputs, products = _kiln.vjp(call, call.inputs, [] if v is None else _as_list("vjp", "v", v), create_graph)
    return call.like_outputs(outputs), call.like_inputs(products)


def jvp(
    func: Callable[..., Tensors], inputs: Tensors, v: Tensors | None = None, create_graph: bool = False
) -> tuple[Any, Any]:
    """The outputs, and the Jacobian times `v`, which is like the inputs. `func` needs second derivatives."""
    call = _OnLists("jvp", func, inputs)
    outputs, products = _kiln.jvp(call, call.inputs, [] if v is None else _as_list("jvp", "v", v), create_graph)
    return call.like_outputs(outputs), call.like_outputs(products)


def jacobian(
    func: Callable[..., Tensors], inputs: Tensors, create_graph: bool = False, *, strategy: str = "reverse-mode"
) -> Any:
    """For each output and within that each input, a tensor of shape `output.shape + input.shape`.

    It takes a pass for each element of the outputs, or in "forward-mode" for each element of the inputs.
    """
    call = _OnLists("jacobian", func, inputs)
    table = _kiln.jacobian(call, call.inputs, create_graph, _is_forward("jacobian", strategy))
    return call.like_outputs([call.like_inputs(row) for row in table])


def batch_jacobian(
    func: Callable[[Tensor], Tensor], input: Tensor, create_graph: bool = False, *, strategy: str = "reverse-mode"
) -> Tensor:
    """The Jacobian of each row of a batch, of shape `output.shape + input.shape[1:]`.

    Each row of the output must depend only on that row of the input. It takes a pass for each element of an output's
    row, or in "forward-mode" of an input's.
    """
    call = _OnLists("batch_jacobian", func, input, gives_one=True)
    return _kiln.batch_jacobian(call, input, create_graph, _is_forward("batch_jacobian", strategy))


def hessian(func: Callable[..., Tensor], inputs: Tensors, create_graph: bool = False) -> Any:
    """The second derivatives of a function that returns one number, for each pair of inputs."""
    call = _OnLists("hessian", func, inputs, gives_one=True)
    return call.like_inputs([call.like_inputs(row) for row in _kiln.hessian(call, call.inputs, create_graph)])
