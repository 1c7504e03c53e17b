"""Loss scaling for float16."""

from collections.abc import Mapping

from .. import _kiln
from .._arguments import checked_state
from .._tensor import Tensor
from .._types import DeviceLike
from ._optimizers import Optimizer


class GradScaler:
    """Scales the loss so that small gradients survive float16, as PyTorch's does.

    Its state is on `device`, so no call but `get_scale` waits, and the others work inside a compiled step. If it is
    not enabled, `step` only steps the optimizer.
    """

    def __init__(
        self,
        device: DeviceLike = "best",
        init_scale: float = 65536.0,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        self._native = _kiln.GradScaler(device, init_scale, growth_factor, backoff_factor, growth_interval, enabled)

    def scale(self, outputs: Tensor) -> Tensor:
        """The loss times the scale, in at least float32."""
        return self._native.scale(outputs)

    def unscale_(self, optimizer: Optimizer) -> None:
        """Divides the optimizer's gradients by the scale, once for each step, so that they can be clipped or read."""
        self._native.unscale_(optimizer._native)

    def step(self, optimizer: Optimizer) -> None:
        """Unscales likewise, and steps the optimizer unless a gradient is infinite or NaN."""
        self._native.step(optimizer._native)

    def update(self) -> None:
        """Grows the scale or backs it off. Call it once an iteration, after every optimizer's step."""
        self._native.update()

    def get_scale(self) -> float:
        """The scale, or 1 if scaling is not enabled. It waits for the GPU."""
        return self._native.get_scale()

    def state_dict(self) -> dict[str, Tensor]:
        """The entries "scale" and "growth_tracker"."""
        return self._native.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Copies the state in, in place. After an error nothing has changed."""
        self._native.load_state_dict(checked_state("load_state_dict", state_dict))
