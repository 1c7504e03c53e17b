"""Prints the table of docs/checking.md: which of the mistakes each checker finds.

    PYTHONPATH=build/python-env/python:tests/python python -m checking.compare_with_pytorch

Every checker gets the same shapes and its own defaults. PyTorch's gradcheck gets float64, as its manual asks. Each
check has a process of its own, since some mistakes damage the heap. One that ends its process has found the mistake.
"""

import os
import warnings

import kiln
import torch

from .mistakes import MISTAKES


def as_custom_op(mistake):
    """The two passes as registered ops, with fake kernels, as `opcheck` needs them. A name keeps its first schema."""
    count = len(mistake.shapes)
    tensors = ", ".join(f"Tensor x{i}" for i in range(count))
    forward = torch.library.custom_op(f"check{count}::forward", mutates_args=(), schema=f"({tensors}) -> Tensor")(
        mistake.run_forward
    )
    backward = torch.library.custom_op(
        f"check{count}::backward", mutates_args=(), schema=f"(Tensor grad, Tensor y, {tensors}) -> Tensor[]"
    )(lambda *operands: list(mistake.run_backward(*operands)))
    forward.register_fake(lambda *inputs: inputs[0].new_empty(shape_of_output[0]))
    backward.register_fake(lambda grad, y, *inputs: [torch.empty_like(x) for x in inputs])
    shape_of_output = [mistake.right(*mistake.inputs(torch.float32)).shape]
    forward.register_autograd(
        lambda ctx, grad: tuple(backward(grad, *ctx.saved_tensors)),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output, *inputs),
    )
    return forward


def own_inputs(mistake):
    return mistake.inputs(torch.float32 if torch.float32 in mistake.dtypes else mistake.dtypes[0])


CHECKERS = {
    "PyTorch's `gradcheck`": lambda m: torch.autograd.gradcheck(m.function(), m.inputs(torch.float64)),
    "`opcheck`": lambda m: torch.library.opcheck(as_custom_op(m), own_inputs(m), test_utils=OPCHECK_TESTS),
    "kiln's `gradcheck`": lambda m: kiln.gradcheck(m.function(), own_inputs(m)),
    "`check_function`": lambda m: kiln.check_function(
        m.function(), own_inputs(m), reference=m.right if m.needs_reference else None
    ),
}
# Its defaults, but for static shapes, since the fake kernels give those of the sample.
OPCHECK_TESTS = ("test_schema", "test_autograd_registration", "test_faketensor", "test_aot_dispatch_static")


def finds(checker, mistake):
    if (child := os.fork()) != 0:
        return os.waitpid(child, 0)[1] != 0
    torch.manual_seed(0)
    try:
        has_passed = checker(mistake)
    except Exception as error:
        os.write(2, f"{mistake.name}: {str(error).strip()[:200]!r}\n".encode())
        has_passed = False
    os._exit(0 if has_passed else 1)


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # OpenMP's threads would not survive a fork
    kiln.set_num_threads(1)
    right = type(MISTAKES[0])("none", torch.exp, "", "", backward=lambda grad, y, x: grad * y)
    assert all(checker(right) for checker in CHECKERS.values()), "a checker fails a right function"
    print(f"| Mistake | {' | '.join(CHECKERS)} |\n|---|{'---|' * len(CHECKERS)}", flush=True)
    for mistake in MISTAKES:
        found = ["yes" if finds(checker, mistake) else "no" for checker in CHECKERS.values()]
        print(f"| {mistake.name} | {' | '.join(found)} |", flush=True)


if __name__ == "__main__":
    main()
