"""Weights go from PyTorch's twin of each benchmark model to kiln's, in C++, and a checkpoint comes back."""

from pathlib import Path

import numpy as np
import pytest
from programs import run_model

torch = pytest.importorskip("torch")
files = pytest.importorskip("safetensors.torch")

GPT = {"workload": "gpt", "shape": [2, 16], "layers": 2, "width": 64, "heads": 2}
CASES = {
    "mlp": {"workload": "mlp", "shape": [4, 784]},
    "cnn": {"workload": "cnn", "shape": [4, 1, 28, 28], "channels_last": True},
    "resnet9": {"workload": "resnet9", "shape": [4, 3, 32, 32], "width": 4, "channels_last": True},
    "depthwise": {"workload": "depthwise", "shape": [4, 3, 16, 16], "width": 8, "channels_last": True},
    "custom-op": {"workload": "custom-op", "shape": [4, 20], "width": 32},
    "silu-norm": {"workload": "silu-norm", "shape": [4, 20], "width": 32},
    "gpt": GPT,
    "gpt-tied": {**GPT, "tied": True},
}


@pytest.fixture
def make_twin(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "bench" / "peer")
    from torch_train import make_workload

    def make(case):
        model, x, y = make_workload(case, torch.device("cpu"))
        if case.get("tied"):
            model.head.weight = model.embed.weight
        return model, x, y

    return make


def assert_same_logits(model, x, path):
    with torch.no_grad():
        wanted = model.eval()(x).numpy()
    np.testing.assert_allclose(np.load(path), wanted, rtol=0, atol=2e-5 * max(1, np.abs(wanted).max()))


@pytest.mark.parametrize("name", CASES)
def test_both_ways_strictly(name, device, make_twin, tmp_path):
    case = CASES[name]
    torch.manual_seed(0)
    model, x, y = make_twin(case)
    if case.get("channels_last"):
        model.to(memory_format=torch.channels_last)
    with torch.no_grad():
        for parameter in model.parameters():  # so that no norm keeps the weights that kiln's would start with
            parameter += 0.02 * torch.randn_like(parameter)
        for _ in range(3):
            model(x)
    weights = tmp_path / "torch.safetensors"
    if case.get("tied"):
        files.save_model(model, weights)  # keeps one name of the two
    else:
        files.save_file({key: value.contiguous() for key, value in model.state_dict().items()}, weights)
    np.save(tmp_path / "x.npy", x.numpy())
    np.save(tmp_path / "y.npy", y.numpy())

    run_model(case, device, weights, tmp_path)
    assert_same_logits(model, x, tmp_path / "loaded.npy")

    fresh = make_twin(case)[0]
    entries = files.load_file(tmp_path / "model.safetensors")
    fresh.load_state_dict(entries, strict=True)
    assert_same_logits(fresh, x, tmp_path / "trained.npy")
    assert not np.allclose(np.load(tmp_path / "trained.npy"), np.load(tmp_path / "loaded.npy"), atol=1e-3)
    assert {key: value.dtype for key, value in entries.items()} == {
        key: value.dtype for key, value in model.state_dict().items()
    }
    counters = {value.item() for key, value in entries.items() if key.endswith("num_batches_tracked")}
    assert counters == ({3 + 2} if name in ("resnet9", "depthwise") else set())
    if case.get("tied"):
        assert torch.equal(entries["head.weight"], entries["embed.weight"])

    resumable = files.load_file(tmp_path / "checkpoint.safetensors")
    fresh = make_twin(case)[0]
    fresh.load_state_dict({key: value for key, value in resumable.items() if not key.startswith("__kiln__.")})
    assert_same_logits(fresh, x, tmp_path / "trained.npy")
