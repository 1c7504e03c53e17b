"""Pictures, beside Pillow and torchvision."""

import io as streams
import itertools
import struct
import zlib

import kiln
import numpy as np
import pytest
from kiln import io

Image = pytest.importorskip("PIL.Image")
ImageOps = pytest.importorskip("PIL.ImageOps")
MODES = {"gray": "L", "gray_alpha": "LA", "rgb": "RGB", "rgba": "RGBA"}
RANDOM = np.random.default_rng(0)


def encoded(image, kind, **options):
    file = streams.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def noise(mode="RGB", width=37, height=22):
    return Image.frombytes(mode, (width, height), RANDOM.bytes(4 * width * height))


def exif(orientation, order="<"):
    notes = Image.Exif()
    notes.endian, notes[0x0112], notes[0x010F] = order, orientation, "a camera"
    return notes


def planes(image):
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def require_image_libraries():
    try:
        io.decode_image(encoded(noise(), "PNG"))
        io.decode_image(encoded(noise(), "JPEG", exif=exif(1)))
    except kiln.Error as error:
        if "built without" not in str(error):
            raise
        pytest.skip(str(error))


@pytest.fixture(autouse=True, scope="module")
def libraries():
    require_image_libraries()


def assert_as_pillow(content):
    upright = ImageOps.exif_transpose(Image.open(streams.BytesIO(content)))
    if upright.mode == "I;16":  # which Pillow would clip, where of all other kinds it keeps the upper bits
        upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
    for mode, name in MODES.items():
        found = io.decode_image(content, mode)
        assert found.is_contiguous()
        np.testing.assert_array_equal(found.numpy(), planes(upright.convert("RGBA").convert(name)), mode, strict=True)


def png(samples, bits, color_type, interlaced, chunks):
    """Pillow writes few of the kinds that it reads."""

    def row(values):
        ones = (values.reshape(-1, 1) >> np.arange(bits - 1, -1, -1)) & 1
        return b"\0" + np.packbits(ones.astype(np.uint8)).tobytes()

    seven = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)]
    passes = [samples[y::down, x::across] for y, x, down, across in seven] if interlaced else [samples]
    data = zlib.compress(b"".join(row(values) for part in passes if part.size for values in part))
    header = struct.pack(">IIBBBBB", samples.shape[1], samples.shape[0], bits, color_type, 0, 0, interlaced)
    parts = [b"IHDR" + header, *chunks, b"IDAT" + data[:9], b"IDAT" + data[9:], b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(part) - 4) + part + struct.pack(">I", zlib.crc32(part)) for part in parts
    )


@pytest.mark.parametrize(
    ("color_type", "channels", "depths"),
    [(0, 1, [1, 2, 4, 8, 16]), (2, 3, [8, 16]), (3, 1, [1, 2, 4, 8]), (4, 2, [8, 16]), (6, 4, [8, 16])],
)
def test_every_kind_of_png(color_type, channels, depths):
    for bits, interlaced, transparent, shape in itertools.product(depths, [0, 1], [False, True], [(1, 1), (11, 13)]):
        samples = RANDOM.integers(1 << bits, size=(*shape, channels))
        chunks = [b"gAMA" + struct.pack(">I", 30000)]  # which neither applies
        if color_type == 3:
            chunks += [b"PLTE" + RANDOM.bytes(3 << bits), *[b"tRNS" + RANDOM.bytes(2)] * transparent]
        elif transparent and color_type in (0, 2) and bits == 8:
            chunks.append(b"tRNS" + samples[0, 0].astype(">u2").tobytes())
        content = png(samples, bits, color_type, interlaced, chunks)
        assert_as_pillow(content)
        assert len(io.decode_image(content)) == (3 if color_type == 3 else channels) + (b"tRNS" in chunks[-1])


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
def test_every_kind_of_jpeg(mode):
    for progressive, subsampling, size in itertools.product([False, True], [0, 1, 2], [(1, 1), (37, 22)]):
        content = encoded(noise(mode, *size), "JPEG", progressive=progressive, subsampling=subsampling)
        assert_as_pillow(content)
        assert len(io.decode_image(content)) == (1 if mode == "L" else 3)
    assert_as_pillow(encoded(noise(mode), "JPEG", restart_marker_rows=1, optimize=True))


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_every_orientation(kind):
    for orientation, order in itertools.product(range(10), "<>"):
        assert_as_pillow(encoded(noise(), kind, exif=exif(orientation, order)))


def test_files_as_cameras_and_programs_leave_them(tmp_path):
    jpeg = encoded(noise(), "JPEG", exif=exif(8), xmp=b"<x/>", icc_profile=bytes(70000), comment="hello")
    tables, scan = jpeg.index(b"\xff\xdb"), jpeg.index(b"\xff\xda")
    assert_as_pillow(jpeg + b"a short video follows")
    assert_as_pillow(jpeg[:tables] + b"\0\0\0" + jpeg[tables:])
    assert_as_pillow(jpeg[: scan + 12] + b"\0" + jpeg[scan + 13 :])  # a last coefficient of 0, as some phones write
    assert_as_pillow(encoded(noise(), "MPO", save_all=True, append_images=[noise()]))
    assert_as_pillow(encoded(noise(), "PNG", save_all=True, append_images=[noise()]))
    assert_as_pillow(encoded(noise(), "PNG", icc_profile=b"no profile") + b"\n")
    path = tmp_path / "\udcff photo.png"
    path.write_bytes(jpeg)
    assert io.load_image(path, mode="rgb").equal(io.decode_image(jpeg))


def test_damage_is_an_error_that_names_the_file(tmp_path):
    progressive, plain = encoded(noise(), "JPEG", progressive=True), encoded(noise(), "JPEG")
    flipped = bytearray(encoded(noise(), "PNG"))
    flipped[100] ^= 1
    cases = {
        "cut short": progressive[: progressive.rindex(b"\xff\xda")],
        "premature end": plain[:-200] + b"\xff\xd9",
        "damaged": flipped,
        "GIF": encoded(noise(), "GIF"),
        "too large": plain.replace(b"\x08\x00\x16\x00\x25", b"\x08\xf0\x00\xf0\x00"),
    }
    for message, content in cases.items():
        (tmp_path / "bad.jpg").write_bytes(content)
        with pytest.raises(kiln.Error, match=rf"bad\.jpg.*{message}"):
            io.load_image(tmp_path / "bad.jpg")


def test_pillow_reads_what_is_saved(device, tmp_path):
    for name in MODES.values():
        wanted = planes(noise(name))
        io.save_image(tmp_path / "a.png", kiln.tensor(wanted, device=device) / 255)
        np.testing.assert_array_equal(planes(Image.open(tmp_path / "a.png")), wanted)
    image = noise(width=200, height=100)
    io.save_image(tmp_path / "a.jpg", kiln.tensor(planes(image), device=device), quality=80)
    wanted = Image.open(streams.BytesIO(encoded(image, "JPEG", quality=80)))
    np.testing.assert_array_equal(planes(Image.open(tmp_path / "a.jpg")), planes(wanted))


def test_a_grid_is_torchvisions():
    torch, utils = pytest.importorskip("torch"), pytest.importorskip("torchvision.utils")
    every_options = [{}, {"nrow": 3, "padding": 1, "pad_value": 0.5}, {"normalize": True, "scale_each": True}]
    every_options += [{"normalize": True}, {"normalize": True, "value_range": (-1, 2), "padding": 0}]
    for shape, options in itertools.product([(7, 3, 4, 5), (9, 1, 2, 2), (1, 1, 3, 2), (4, 5)], every_options):
        images = RANDOM.normal(size=shape).astype(np.float32)
        wanted = utils.make_grid(torch.from_numpy(images), **options).numpy()
        np.testing.assert_allclose(io.make_grid(kiln.tensor(images), **options).numpy(), wanted, atol=1e-6, strict=True)


def test_scaling_is_within_one_level_of_pillows():
    functional = pytest.importorskip("torchvision.transforms.functional")
    for width, height, new_width, new_height in RANDOM.integers(1, 60, (40, 4)).tolist():
        image = noise("RGB", width, height)
        ours = kiln.tensor(planes(image))
        wanted = planes(image.resize((new_width, new_height), Image.Resampling.BILINEAR)).astype(int)
        np.testing.assert_allclose(io.resize(ours, (new_height, new_width)).numpy(), wanted, atol=1, rtol=0)
        wanted = planes(functional.center_crop(functional.resize(image, new_width), new_width)).astype(int)
        np.testing.assert_allclose(io.resize_and_crop(ours, new_width).numpy(), wanted, atol=1, rtol=0)


def test_a_folder_is_torchvisions(tmp_path):
    vision = pytest.importorskip("torchvision")
    for name, size in {"b/1.jpg": (900, 600), "b/2.png": (30, 50), "a/x.JPEG": (50, 33), "Z/y.jpg": (64, 64)}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        noise(width=6, height=6).resize(size, Image.Resampling.BICUBIC).save(tmp_path / name)
    steps = vision.transforms.Compose([vision.transforms.Resize(32), vision.transforms.CenterCrop(32), planes])
    wanted = vision.datasets.ImageFolder(tmp_path, steps)
    ours = io.ImageFolder(tmp_path, lambda image: image.int(), size=32)
    assert (ours.class_to_idx, list(ours.samples), ours.targets) == (
        wanted.class_to_idx,
        wanted.samples,
        wanted.targets,
    )
    for (image, label), (wanted_image, wanted_label) in zip(io.batches(ours, num_workers=2), wanted, strict=True):
        assert label.item() == wanted_label
        assert np.abs(image[0].numpy() - wanted_image).mean() < 2

    (tmp_path / "a/bad.png").write_text("")
    ours = io.ImageFolder(tmp_path, size=8)
    with pytest.raises(kiln.Error, match=r"a/bad\.png.*empty"):
        list(io.batches(ours, size=2, num_workers=2))
    assert ["a/bad.png" in error for error in ours.drop_unreadable()] == [True]
    assert (list(ours.samples), len(io.batches(ours))) == (wanted.samples, 4)
