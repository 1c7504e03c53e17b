"""LSTM and GRU beside PyTorch's in f64, at sizes and dtypes that give the GPU's kernels each of their arrangements."""

from typing import Any

import kiln
import numpy as np
import pytest
import torch

from .test_sequence_layers import call_pytorch, flat

TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "tf32": 3e-3, "float16": 5e-3, "bfloat16": 3e-2, "autocast": 3e-2}

# The kind, the dtype, the hidden size and the batch.
SIZES = [
    ("LSTM", "tf32", 1, 1),
    ("GRU", "float32", 7, 3),
    ("LSTM", "autocast", 12, 5),
    ("GRU", "float16", 9, 2),
    ("GRU", "bfloat16", 33, 700),
    ("LSTM", "float64", 101, 9),
    ("GRU", "tf32", 128, 32),
    ("LSTM", "float32", 200, 21),
    ("LSTM", "tf32", 255, 300),
    ("GRU", "autocast", 390, 17),
    ("LSTM", "tf32", 512, 10),
    ("LSTM", "float16", 700, 4),
]


def results_and_gradients(library: Any, layer: Any, arrays: list[Any], call: Any, **place: Any) -> list[Any]:
    x, *state = inputs = [library.tensor(array).to(**place).requires_grad_() for array in arrays]
    results = flat(call(x, tuple(state) if len(state) == 2 else state[0]))
    sum(library.sin(result.double() + 1).sum() for result in results).backward()
    found = [*results, *(each.grad for each in [*inputs, *layer.parameters()])]
    layer.zero_grad()
    return [each.detach().double().cpu().numpy() for each in found]


@pytest.mark.parametrize(("kind", "dtype", "hidden", "batch"), SIZES)
def test_results_and_gradients(kind: str, dtype: str, hidden: int, batch: int, device: str) -> None:
    if device == "cpu" and hidden > 16:
        pytest.skip("the CPU takes large sizes step by step")
    rng, steps = np.random.default_rng(hidden), 6
    torch.manual_seed(hidden)
    options = {"bidirectional": True, "batch_first": hidden % 2 == 0, "num_layers": 2 if hidden < 100 else 1}
    stored = getattr(kiln, dtype) if dtype not in ("tf32", "autocast") else kiln.float32
    theirs = getattr(torch.nn, kind)(5, hidden, **options).double()
    ours = getattr(kiln.nn, kind)(5, hidden, device=device, dtype=stored, **options)
    ours.load_state_dict({name: kiln.tensor(x.numpy()).to(stored) for name, x in theirs.state_dict().items()})
    arrays = [rng.standard_normal([batch, steps, 5] if options["batch_first"] else [steps, batch, 5])]
    arrays += [rng.uniform(-1, 1, [2 * options["num_layers"], batch, hidden]) for _ in range(1 + (kind == "LSTM"))]
    lengths = rng.integers(1, steps + 1, batch)

    def call_theirs(x: Any, state: Any) -> Any:
        return call_pytorch(theirs, x, hx=state, lengths=torch.tensor(lengths))

    def call_ours(x: Any, state: Any) -> Any:
        with kiln.autocast(device, kiln.bfloat16, enabled=dtype == "autocast"):
            return ours(x, state, lengths=kiln.tensor(lengths))

    wanted = results_and_gradients(torch, theirs, arrays, call_theirs, dtype=torch.float64)
    allowed = kiln.allow_tf32()
    kiln.set_allow_tf32(dtype == "tf32")
    try:
        found, again = (
            results_and_gradients(kiln, ours, arrays, call_ours, device=device, dtype=stored) for _ in range(2)
        )
    finally:
        kiln.set_allow_tf32(allowed)
    for i, (first, second, reference) in enumerate(zip(found, again, wanted, strict=True)):
        assert np.linalg.norm(first - reference) <= TOLERANCES[dtype] * np.linalg.norm(reference), i
        assert np.array_equal(first, second), i
