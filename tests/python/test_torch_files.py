"""Files that torch.save writes, in kiln.io.load and kiln.load_weights."""

import argparse
import collections
import json
import os
import pickle
import random
import tarfile
import zipfile

import kiln
import numpy as np
import pytest

torch = pytest.importorskip("torch")


@pytest.fixture(params=["zip", "old"])
def save(request, tmp_path):
    def write(content, name="model.pt", **options):
        torch.save(content, tmp_path / name, _use_new_zipfile_serialization=request.param == "zip", **options)
        return tmp_path / name

    return write


def assert_same(loaded, wanted):
    assert loaded.keys() == wanted.keys()
    for name, tensor in wanted.items():
        assert loaded[name].is_contiguous(), name
        torch.testing.assert_close(torch.from_dlpack(loaded[name]), tensor.detach(), rtol=0, atol=0, equal_nan=True)


def refused(path, *parts, **options):
    with pytest.raises(kiln.Error) as error:
        kiln.io.load(path, **options)
    assert [part for part in (str(path), *parts) if part not in str(error.value)] == [], error.value


def network(nn):
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 2))


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_every_dtype_and_kind_of_tensor(save, protocol):
    values = torch.arange(-3.0, 3).view(2, 3) * 1.7
    names = ["float64", "float32", "float16", "bfloat16", "int64", "int32", "uint8", "bool"]
    tensors = {name: values.to(getattr(torch, name)) for name in names}
    noted, frozen = values.clone(), torch.nn.Parameter(values, requires_grad=False)
    noted.note = frozen.note = "an attribute"
    tensors |= {"noted": noted, "frozen": frozen, "parameter": torch.nn.Parameter(values), "größe\n": torch.tensor(1.5)}
    tensors |= {"empty": torch.zeros(2, 0, 3), "no longs": torch.zeros(0).long(), "negated": values._neg_view()}
    assert_same(kiln.io.load(save(tensors, pickle_protocol=protocol)), tensors)


def test_dtypes_that_kiln_lacks_are_widened_or_named(save):
    wider = dict.fromkeys(["int8", "int16", "uint16"], torch.int32) | dict.fromkeys(["uint32", "uint64"], torch.int64)
    wider |= dict.fromkeys(["float8_e5m2", "float8_e4m3fn", "float8_e5m2fnuz", "float8_e4m3fnuz"], torch.float16)
    tensors = {name: torch.arange(12.0).view(3, 4).to(getattr(torch, name))[1:].t() for name in wider}
    tensors["bytes"], wider["bytes"] = tensors["uint16"].t().view(torch.uint8), torch.uint8
    assert_same(kiln.io.load(save(tensors)), {name: x.to(wider[name]) for name, x in tensors.items()})
    path = save({"z": torch.ones(2, dtype=torch.complex64), "x": torch.ones(2)})
    refused(path, '"z"', "Complex")
    assert kiln.io.load(path, "x")["x"].tolist() == [1, 1]


def test_random_views_of_shared_storages(save):
    rng = random.Random(0)
    bases = [torch.arange(120).to(dtype) for dtype in (torch.float32, torch.bfloat16, torch.int64)]
    views = {f"whole{i}": base for i, base in enumerate(bases)} | {"tied": bases[0], "folded": bases[0].view(6, 20)}
    for i in range(300):
        sizes = [rng.randint(0, 4) for _ in range(rng.randint(0, 4))]
        views[str(i)] = rng.choice(bases).as_strided(sizes, [rng.randint(0, 8) for _ in sizes], rng.randint(0, 20))
    loaded = kiln.io.load(save(views))
    assert_same(loaded, views)
    loaded["tied"].fill_(-1)
    assert [name for name, x in loaded.items() if (x < 0).any().item()] == ["tied", "whole0"]


def test_a_bare_tensor_a_list_and_any_extension(save):
    x = torch.rand(2, 3)
    for name in ("x.pt", "x.pth", "x.bin", "x.ckpt", "x.pth.tar", "x.npy", "x.npy.pt", "ü" * 120):
        assert kiln.io.load_tensor(save(x, name)).tolist() == x.tolist()
    assert_same(kiln.io.load(save([x, (None, {2: x})])), {"0": x, "1.1.2": x})
    assert kiln.io.load(save({})) == {}
    refused(save({"a.b": x, "a": {"b": x}}), "two tensors", '"a.b"')


def test_tensors_from_a_gpu(save, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    path = save({"x": torch.arange(3)})
    assert b"cuda:3" in path.read_bytes()
    assert kiln.io.load(path)["x"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_training_checkpoint(save, protocol):
    theirs, ours, x = network(torch.nn), network(kiln.nn), torch.rand(5, 3)
    optimizer = torch.optim.AdamW(theirs.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 5])
    theirs(x).sum().backward()
    optimizer.step()
    content = {"model": theirs.state_dict(), "optimizer": optimizer.state_dict(), "scheduler": scheduler.state_dict()}
    content |= {"epoch": 7, "best": -(2**40), "losses": collections.defaultdict(list, train=[0.5, float("nan")])}
    content |= {"about": ("net", torch.float16, torch.device("cuda", 1), x.shape, {4}, b"\xff", b"", 2**70, True)}
    path = save(content | {"random": random.getstate()}, "last.ckpt", pickle_protocol=protocol)

    moments = {f"optimizer.state.{i}.{k}": x for i, s in content["optimizer"]["state"].items() for k, x in s.items()}
    assert_same(kiln.io.load(path), {f"model.{name}": x for name, x in theirs.state_dict().items()} | moments)
    plain = kiln.io.load_metadata(path)
    wanted = {"epoch": "7", "best": str(-(2**40)), "optimizer.param_groups.0.lr": "0.001", "losses.train.1": "nan"}
    wanted |= {"scheduler.milestones.3": "1", "about.1": "torch.float16", "about.2": "cuda:1", "about.3.0": "5"}
    assert {name: plain[name] for name in wanted} == wanted

    for strict in (True, False):
        with pytest.raises(kiln.Error, match=r'prefix to "model"$'):
            kiln.load_weights(ours, path, strict)
    kiln.load_weights(ours, path, prefix="model")
    torch.testing.assert_close(torch.from_dlpack(ours.eval()(kiln.from_dlpack(x)).detach()), theirs.eval()(x))


def test_a_prefix_or_names_leave_objects_out(save):
    weights = torch.nn.DataParallel(network(torch.nn)).state_dict()
    path = save({"args": argparse.Namespace(lr=1), "best": np.float64(1), "net": weights, "ema": weights})
    refused(path, '"args"', "argparse.Namespace", "state_dict", "prefix")
    refused(path, '"model."', '"ema", "net"', prefix="model")
    assert list(kiln.io.load(path, "0.bias", prefix="net.module.")) == ["0.bias"]
    with pytest.raises(kiln.Error, match=r'prefix to "ema\.module"$'):
        kiln.load_weights(network(kiln.nn), path, prefix="ema")
    assert kiln.load_weights(network(kiln.nn), path, prefix="ema.module") == ([], [])


def test_shards(save, tmp_path):
    tensors = {"a": torch.rand(2), "b": torch.rand(3)}
    shards = {name: save({name: x}, f"{name}.bin").name for name, x in tensors.items()}
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    assert_same(kiln.io.load(tmp_path / "pytorch_model.bin.index.json"), tensors)


class Marked(torch.Tensor):
    pass


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("protocol", [2, 4])
def test_other_objects_are_refused_by_name_and_never_run(save, protocol, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    x, hiding = torch.ones(2), torch.ones(2)
    hiding.note = MakesFolder()
    for content, *parts in [
        (network(torch.nn), "the file holds", "torch.nn.modules.container.Sequential"),
        ({"a": [x, MakesFolder()]}, '"a.1"', "posix.mkdir"),
        (hiding, "posix.mkdir"),
        ({"a": np.ones(2)}, "numpy", "torch.tensor()"),
        ({"a": x.to_sparse()}, "to_dense"),
        ({"a": torch.quantize_per_tensor(x, 0.1, 0, torch.qint8)}, "dequantize"),
        ({"a": x.to("meta")}, "meta device"),
        ({"a": x.as_subclass(Marked)}, "Marked"),
        ({"a": x.untyped_storage()}, "Storage"),
        ({"a": len}, "builtins.len"),
        ({(1, 2): x}, "a key"),
    ]:
        refused(save(content, pickle_protocol=protocol), "state_dict", *parts)
    assert not (tmp_path / "made").exists()


@pytest.mark.filterwarnings("ignore")
def test_other_files_are_named(tmp_path):
    path = tmp_path / "model.pt"
    torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)).save(path)
    refused(path, "TorchScript", "state_dict")
    with tarfile.open(tmp_path / "model.tar", "w") as archive:
        archive.add(path, "model.pt")
    refused(tmp_path / "model.tar", "tar archive")
    with zipfile.ZipFile(tmp_path / "model.zip", "w") as archive:
        archive.write(path, "model.pt")
    refused(tmp_path / "model.zip", "model.pt", "unpack")
    path.write_bytes(pickle.dumps({"x": torch.ones(2)}))
    refused(path, "pickle that torch.save did not write")
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n")
    refused(path, "Git LFS")


def test_a_file_that_is_cut_anywhere_says_so(save):
    path = save({"a": torch.rand(5), "b": torch.arange(3)})
    for size in reversed(range(30, path.stat().st_size)):
        os.truncate(path, size)
        refused(path, "cut short")


def test_checksums_count_where_there_are_any(tmp_path):
    path, x = tmp_path / "x.pt", torch.full((8,), 77, dtype=torch.uint8)
    torch.save(x, path)
    path.write_bytes(path.read_bytes().replace(b"M" * 8, b"N" * 8))
    refused(path, "damaged")
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(x, path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert kiln.io.load_tensor(path).tolist() == x.tolist()


@pytest.mark.skipif(not os.environ.get("KILN_LARGE_TESTS"), reason="needs KILN_LARGE_TESTS=1")
def test_a_file_past_4_gib(tmp_path):
    large = torch.zeros(2**32 + 8, dtype=torch.uint8)
    large[-1] = 9
    torch.save({"large": large, "after": torch.arange(3)}, tmp_path / "x.pt")
    loaded = kiln.io.load(tmp_path / "x.pt")
    assert (loaded["large"][-2:].tolist(), loaded["after"].tolist()) == ([0, 9], [0, 1, 2])
