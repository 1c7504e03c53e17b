"""The example train_images from end to end, with the published weights."""

import csv
import shutil
import signal
import subprocess

import numpy as np
import pytest
from programs import path_of, run
from test_pretrained import download, torch

Image = pytest.importorskip("PIL.Image")
vision = pytest.importorskip("torchvision")
SIDE = 32


def make_stripes(folder):
    """Two classes, with a stray file and a picture that is cut."""
    random = np.random.default_rng(0)
    for name in ("across", "down"):
        (folder / name).mkdir(parents=True)
        for i in range(10):
            wave = np.sin(np.arange(48) * random.uniform(0.4, 0.8) + random.uniform(0, 6))[:, None, None]
            pixels = (128 + wave * random.uniform(60, 120, 3)).repeat(48, 1).astype(np.uint8)
            image = Image.fromarray(pixels if name == "across" else pixels.transpose(1, 0, 2))
            image.crop((0, 0, 48 - i, 40 + i // 2)).save(folder / name / f"{i}.{'png' if i % 2 else 'jpg'}")
    (folder / "down/.DS_Store").write_text("")
    (folder / "down/cut.jpg").write_bytes((folder / "down/0.jpg").read_bytes()[:300])


def test_it_learns_resumes_and_exports(device, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    tensors = pytest.importorskip("safetensors.torch")
    make_stripes(tmp_path / "data")
    published = download("timm/resnet18.a1_in1k") / "model.safetensors"
    torch.save(tensors.load_file(published), tmp_path / "resnet18.pth")
    flags = ["--data", tmp_path / "data", "--size", SIDE, "--batch-size", 8, "--epochs", 4, "--device", device]
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    output = run("train_images", *flags, "--weights", published, "--out", whole, "--workers", 0)
    if "built without" in output:
        pytest.skip(output)
    assert "training on 16 pictures of 2 classes, and holding out 4" in output
    assert "down/cut.jpg" in output
    assert (whole / "classes.txt").read_text() == "across\ndown\n"

    rows = list(csv.DictReader((whole / "predictions.csv").read_text().splitlines()))
    assert [row["prediction"] for row in rows] == [row["class"] for row in rows] == ["across"] * 2 + ["down"] * 2
    steps = [vision.transforms.Resize(SIDE), vision.transforms.CenterCrop(SIDE), vision.transforms.ToTensor()]
    images = torch.stack([vision.transforms.Compose(steps)(Image.open(row["path"])) for row in rows])
    logits = torch.from_numpy(runtime.InferenceSession(whole / "model.onnx").run(None, {"images": images.numpy()})[0])
    assert logits.argmax(1).tolist() == [0, 0, 1, 1]
    np.testing.assert_allclose(logits.softmax(1).amax(1), [float(row["probability"]) for row in rows], atol=0.02)
    reference = vision.models.resnet18(num_classes=2).eval()
    reference.load_state_dict(tensors.load_file(whole / "model.safetensors"))
    normalised = vision.transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])(images)
    np.testing.assert_allclose(logits, reference(normalised).detach(), atol=1e-4)

    command = [path_of("train_images"), *flags, "--weights", tmp_path / "resnet18.pth", "--out", parts, "--workers", 2]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as stopped:
        next(line for line in stopped.stdout if "  step " in line)
        stopped.send_signal(signal.SIGINT)
        stopped.communicate()
    assert "resumed" in run("train_images", "--resume", "--out", parts, "--device", device)
    for name in ("model.safetensors", "predictions.csv"):
        assert (whole / name).read_bytes() == (parts / name).read_bytes()
    curves = [list(csv.DictReader((out / "log/scalars.csv").read_text().splitlines())) for out in (whole, parts)]
    points = [sorted((row["tag"], row["step"], row["value"]) for row in curve) for curve in curves]
    assert points[0] == points[1]
    assert len(points[0]) == 8 + 4

    (tmp_path / "data/down/0.jpg").unlink()
    assert "other data" in run("train_images", "--resume", "--out", parts, status=1)
    shutil.rmtree(tmp_path)  # pytest would keep its 500 MB
