"""The example fit_image, on a small picture that is not square."""

import numpy as np
import pytest
from programs import path_of, run

images = pytest.importorskip("test_images")
Image = pytest.importorskip("PIL.Image")


def test_it_draws_the_picture_and_keeps_an_earlier_one(device, tmp_path):
    path_of("fit_image")
    images.require_image_libraries()
    rows, columns = np.mgrid[:24, :40]
    pixels = np.stack([rows * 10, columns * 6, 200 * ((rows // 6 + columns // 5) % 2)], -1).astype(np.uint8)
    Image.fromarray(pixels).save(tmp_path / "given.png")
    flags = [tmp_path / "given.png", "--out", tmp_path, "--steps", 300, "--batch-size", 256, "--device", device]
    run("fit_image", *flags)
    assert np.abs(np.asarray(Image.open(tmp_path / "fitted.png"), float) - pixels).mean() < 5
    assert "--overwrite" in run("fit_image", *flags, status=1)
