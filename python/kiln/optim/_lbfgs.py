"""L-BFGS, whose step takes a closure."""

from collections.abc import Callable, Sequence
from typing import Any

from .. import _kiln
from .._tensor import Tensor
from ._optimizers import Optimizer, Params


class LBFGS(Optimizer):
    """Limited-memory BFGS, as in PyTorch, for a loss that is the same function at each call.

    It has one group, whose parameters are all float32 or all float64, on one device. A step takes up to `max_iter`
    iterations and `max_eval` calls of the closure. `line_search_fn` is None or "strong_wolfe".
    """

    _kind = "LBFGS"
    _native: _kiln.LBFGS

    def __init__(
        self,
        params: Params,
        lr: float = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        limits = {"max_iter": max_iter, "max_eval": max_eval, "history_size": history_size}
        tolerances = {"tolerance_grad": tolerance_grad, "tolerance_change": tolerance_change}
        super().__init__(params, {"lr": lr, **limits, **tolerances, "line_search_fn": line_search_fn})

    def _add_native_group(self, params: Sequence[Tensor], entries: dict[str, Any]) -> None:
        if self._groups:
            raise ValueError("LBFGS: takes only one group of parameters")
        self._native = _kiln.LBFGS(params, entries)

    def step(self, closure: Callable[[], Tensor]) -> Tensor:  # type: ignore[override]
        """Returns the first loss. After an error the parameters and the state are as they were.

        `closure` drops the gradients, finds the loss, calls `backward` and returns the loss. It may be compiled; this
        step, which reads the loss on the host, may not.
        """

        def checked() -> Tensor:
            if not isinstance(loss := closure(), Tensor):
                raise TypeError(f"LBFGS: the closure must return the loss as a Tensor, not a {type(loss).__name__}")
            return loss

        return self._native.step_with(checked)
