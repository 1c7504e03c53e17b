"""Published weights give the logits of transformers and timm. See ../requirements-pretrained.txt."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from programs import run, run_model

torch = pytest.importorskip("torch")
hub = pytest.importorskip("huggingface_hub")


def download(name):
    try:
        hub.hf_hub_download(name, "config.json")
        return Path(hub.hf_hub_download(name, "model.safetensors")).parent
    except OSError as error:  # the base of the hub's errors, for an unreachable server too
        pytest.skip(f"cannot download {name}: {error}")


def test_distilgpt2_matches_transformers_and_learns(device, tmp_path):
    transformers = pytest.importorskip("transformers")
    folder = download("distilbert/distilgpt2")
    sentence = [464, 2068, 7586, 21831, 18045, 625, 262, 16931, 3290, 13]
    tokens = torch.tensor([sentence, [50256, *reversed(sentence[1:])]])
    with torch.no_grad():
        wanted = transformers.GPT2LMHeadModel.from_pretrained(folder).eval()(tokens, labels=tokens)
    np.save(tmp_path / "tokens.npy", tokens.numpy())
    np.save(tmp_path / "compare.npy", wanted.logits.numpy())

    files = [f"--{name}={tmp_path / name}.npy" for name in ("tokens", "logits", "compare")]
    output = run("finetune_gpt2", folder, *files, "--steps", 3, "--device", device, "--out", tmp_path)
    np.testing.assert_allclose(np.load(tmp_path / "logits.npy"), wanted.logits.numpy(), rtol=0, atol=1e-3)
    losses = [float(text) for text in re.findall(r"loss (\S+)", output)]
    assert len(losses) == 4
    assert losses[0] == pytest.approx(wanted.loss.item(), abs=1e-3)
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < 0.75 * losses[0]

    shutil.copyfile(folder / "config.json", tmp_path / "config.json")
    with torch.no_grad():
        tuned = transformers.GPT2LMHeadModel.from_pretrained(tmp_path).eval()
        assert tuned(tokens, labels=tokens).loss.item() == pytest.approx(losses[-1], abs=1e-3)
    assert "not within" in run("finetune_gpt2", tmp_path, *files, "--overwrite", "--device", device, status=1)
    (tmp_path / "model.safetensors").unlink()  # pytest would keep its 330 MB


def test_resnet18_matches_timm(device, tmp_path):
    timm = pytest.importorskip("timm")
    weights = download("timm/resnet18.a1_in1k") / "model.safetensors"
    torch.manual_seed(0)
    x = torch.nn.functional.interpolate(torch.randn(2, 3, 14, 14), size=224, mode="bicubic")
    with torch.no_grad():
        wanted = timm.create_model("resnet18", checkpoint_path=str(weights)).eval()(x).numpy()
    np.save(tmp_path / "x.npy", x.numpy())
    for channels_last in (False, True):
        run_model({"workload": "resnet18", "channels_last": channels_last}, device, weights, tmp_path)
        np.testing.assert_allclose(np.load(tmp_path / "loaded.npy"), wanted, rtol=0, atol=1e-3)
