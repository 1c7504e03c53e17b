"""kiln against PyTorch. PyTorch always runs on the CPU, so that a GPU is held to the same values as a CPU."""

import pytest

pytest.importorskip("torch", reason="the parity suite needs PyTorch")
