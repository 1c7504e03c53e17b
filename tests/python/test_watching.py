"""The log as TensorBoard reads it, the progress bar and the plot."""

import csv
import io
import math
import os
import subprocess
import sys
from xml.etree import ElementTree

import kiln
import numpy as np
import pytest

needs_events = pytest.mark.skipif(not kiln.SummaryWriter.can_write_events(), reason="built without event files")


def events_in(folder):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    return reader.EventAccumulator(str(folder), size_guidance={"scalars": 0, "images": 0}).Reload()


def event_curves(folder):
    events = events_in(folder)
    return {tag: [(point.step, point.value) for point in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def csv_curves(folder):
    found = {}
    with open(folder / "scalars.csv", newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file, strict=True):
            found.setdefault(row["tag"], []).append((int(row["step"]), float(row["value"])))
    return found


def curves(folder):
    """Those of both formats, which must agree."""
    np.testing.assert_equal(event_curves(folder), csv_curves(folder))
    return csv_curves(folder)


def run(folder, value, steps_by_tag, **options):
    with kiln.SummaryWriter(folder, **options) as log:
        for tag, steps in steps_by_tag.items():
            for step in steps:
                log.add_scalar(tag, value, step)


@needs_events
def test_any_tag_and_any_number(device, tmp_path):
    tags = ["loss/train", "a,b", 'say "x"', "two\nlines", "cr\r\nlf", " größe 損失 😀 ", '"', "x" * 5000]
    values = [0.25, math.nan, math.inf, -math.inf, -3.0, 2.0**-10]
    for _ in range(2):  # the second run must recognise each tag
        with kiln.SummaryWriter(tmp_path) as log:
            for step, value in enumerate(values):
                for tag, kind in zip(
                    tags, [float, np.float32, lambda x: kiln.tensor([[x]], device=device)] * 3, strict=False
                ):
                    log.add_scalar(tag, kind(value), step << 40)
    np.testing.assert_equal(curves(tmp_path), {tag: [(i << 40, x) for i, x in enumerate(values)] for tag in tags})
    table = pytest.importorskip("pandas").read_csv(tmp_path / "scalars.csv")
    assert list(table["tag"][: len(tags)]) == tags
    np.testing.assert_equal(list(table["value"][:: len(tags)]), values)
    np.testing.assert_equal(kiln.io.load(tmp_path / "scalars.csv")["value"].tolist(), list(table["value"]))


@needs_events
def test_pictures(device, tmp_path):
    pillow = pytest.importorskip("PIL.Image")
    pixels = np.random.default_rng(0).integers(0, 256, (5, 7, 4), dtype=np.uint8)
    floats = kiln.tensor(pixels[..., :3] / 255, device=device).permute(2, 0, 1)
    with kiln.SummaryWriter(tmp_path) as log:
        log.add_image("floats", floats, 3)
        floats.zero_()
        log.add_image("alpha", pixels, 3, dataformats="HWC")
        log.add_image("grey", pixels[..., 0], 3)
        log.add_image("grid", kiln.ones(2, 3, 4, 4, device=device), 3)
        with pytest.raises(kiln.Error, match=r"\[5, 7, 4\]"):
            log.add_image("wrong", pixels, 3)
        with pytest.raises(kiln.Error, match="i64"):
            log.add_image("wrong", kiln.arange(4).view(2, 2), 3)
    events = events_in(tmp_path)
    for tag, wanted in {"floats": pixels[..., :3], "alpha": pixels, "grey": pixels[..., 0]}.items():
        (image,) = events.Images(tag)
        assert (image.step, image.height, image.width) == (3, 5, 7)
        np.testing.assert_equal(np.array(pillow.open(io.BytesIO(image.encoded_image_string))), wanted)
    assert events.Images("grid")[0].width == 14
    run(tmp_path, 0, {}, purge_step=3)
    assert (events_in(tmp_path).Tags()["images"], len(events_in(tmp_path / "replaced/1").Tags()["images"])) == ([], 4)


@needs_events
def test_a_resumed_run_replaces_each_tag_from_its_own_step(tmp_path):
    run(tmp_path, 1, {"loss": [10, 20, 30, 40], "by epoch": [1, 2], "once": [35]})
    run(tmp_path, 2, {"loss": [30, 30], "by epoch": [2, 3]})
    wanted = {"loss": [(10, 1), (20, 1), (30, 2), (30, 2)], "by epoch": [(1, 1), (2, 2), (3, 2)], "once": [(35, 1)]}
    assert curves(tmp_path) == wanted
    assert curves(tmp_path / "replaced/1") == {"loss": [(30, 1), (40, 1)], "by epoch": [(2, 1)]}
    run(tmp_path, 3, {"loss": [40]})
    assert os.listdir(tmp_path / "replaced") == ["1"]
    run(tmp_path, 4, {"loss": [25]}, purge_step=20)
    assert curves(tmp_path) == {"loss": [(10, 1), (25, 4)], "by epoch": wanted["by epoch"]}
    assert curves(tmp_path / "replaced/2") == {"loss": [(20, 1), (30, 2), (30, 2), (40, 3)], "once": [(35, 1)]}


@needs_events
@pytest.mark.parametrize("zeros", [0, 100])
def test_a_crash_at_any_byte_spares_the_whole_records(tmp_path, zeros):
    tag = 'a\n"b'
    run(tmp_path / "whole", 1, {tag: [0, 1]})
    files = {path.name: path.read_bytes() for path in (tmp_path / "whole").iterdir()}
    for size in range(0, max(map(len, files.values())), 3):
        folder = tmp_path / str(size)
        folder.mkdir()
        for name, content in files.items():
            (folder / name).write_bytes(content[:size] + bytes(zeros))
        run(folder, 2, {tag: [1, 2]})
        for found in (event_curves(folder), csv_curves(folder)):
            assert found in ({tag: [(1, 2), (2, 2)]}, {tag: [(0, 1), (1, 2), (2, 2)]}), size
    assert curves(folder) == {tag: [(0, 1), (1, 2), (2, 2)]}


@needs_events
@pytest.mark.parametrize("end", ["os.kill(os.getpid(), 9)", "log.add_image('x', kiln.ones(99, 99), 0); raise KeyError"])
def test_a_program_that_never_closes_its_log_loses_nothing(tmp_path, end):
    start = "import kiln, os, sys\nlog = kiln.SummaryWriter(sys.argv[1])\nfor i in range(50): log.add_scalar('a', i, i)"
    assert subprocess.run([sys.executable, "-c", f"{start}\n{end}", tmp_path], capture_output=True).returncode != 0
    assert curves(tmp_path) == {"a": [(i, i) for i in range(50)]}
    assert events_in(tmp_path).Tags()["images"] == ["x"] * ("add_image" in end)


def test_csv_alone_goes_on_in_a_file_that_a_spreadsheet_saved(tmp_path):
    (tmp_path / "scalars.csv").write_bytes("\ufeffstep,tag,value,wall_time\r\n1,loss,5,0\r\n2,loss,6,0\r\n".encode())
    run(tmp_path, 0.1, {"loss": [2]}, events=False)
    assert kiln.io.load(tmp_path / "scalars.csv")["value"].tolist() == [5, 0.1]
    assert sorted(os.listdir(tmp_path)) == ["replaced", "scalars.csv"]


@pytest.mark.parametrize("is_terminal", [False, True])
def test_the_progress_bar(is_terminal, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    out = type("Out", (io.StringIO,), {"isatty": lambda self: is_terminal})()
    with kiln.ProgressBar("größe", 40, file=out) as bar:
        print("a line", file=bar.interject())
        for done in range(1, 41):
            bar.show(done, 0.5)
    assert out.getvalue().count("\n") == (2 if is_terminal else 11)
    assert "step 40/40  loss 0.5000" in out.getvalue()


def test_the_plot_is_xml_with_its_words_as_text(tmp_path):
    plot = kiln.LinePlot("<a> & ü", "step\0", points=[(0, 1), (1, math.nan), (2, 0.5)])
    kiln.save_svg(tmp_path / "loss.svg", plot)
    assert (tmp_path / "loss.svg").read_text(encoding="utf-8") == kiln.to_svg(plot)
    assert {"<a> & ü", "step\\x00"} <= set(ElementTree.parse(tmp_path / "loss.svg").getroot().itertext())
