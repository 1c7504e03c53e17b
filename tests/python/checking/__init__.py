"""The checks, on functions of PyTorch."""

import pytest

pytest.importorskip("torch", reason="these tests need PyTorch")
