"""The module's surface: that it covers the C++ ops, and that its docstrings and stubs hold."""

import ast
import inspect
import re
from pathlib import Path

import kiln
import pytest

ROOT = Path(__file__).resolve().parents[2]
HEADERS = sorted((ROOT / "ops/include/kiln/ops").glob("*.h"))


def declarations(header):
    """Each public function that returns tensors or nothing, with the fields of its options."""
    text = re.sub(r"namespace detail \{.*?\n\}", "", re.sub(r"//.*", "", header.read_text()), flags=re.S)
    for result, name, parameters in re.findall(r"^(?! )(?:inline )?([\w:<>, ]+) (\w+)\(([^)]*)\)", text, re.M):
        if re.search("Tensor|ValuesAndIndices|void", result):
            options = re.search(r"(\w+Options)&", parameters)
            body = options and re.search(rf"struct {options[1]} \{{(.*?)\n\}};", text, re.S)
            yield name, re.findall(r"(\w+) = ", body[1]) if body else []


def test_every_cpp_op_is_a_function_with_all_of_its_options():
    ops = [op for header in HEADERS for op in declarations(header)]
    assert ("conv2d", ["stride", "padding", "dilation", "groups"]) in ops
    assert [name for name, _ in ops if not inspect.isfunction(getattr(kiln, name, None))] == []
    for name, options in ops:
        assert set(options) <= set(inspect.signature(getattr(kiln, name)).parameters), name


def test_a_declaration_gives_keywords_a_method_and_a_docstring():
    assert str(inspect.signature(kiln.nll_loss)).replace("'", "") == (
        "(input: Tensor, target: Tensor, weight: Tensor | None = None, *, ignore_index: int = -100, "
        "reduction: str = mean) -> Tensor"
    )
    assert 'reduction: "none", "mean" or "sum".' in kiln.nll_loss.__doc__
    assert "Python" not in kiln.nll_loss.__doc__
    assert kiln.rsqrt.__doc__ == "1 / sqrt(input). Integers give float32."
    assert (kiln.Tensor.rsqrt, hasattr(kiln.Tensor, "nll_loss")) == (kiln.rsqrt, False)


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        ("Tensor f(const Tensor& x, std::FILE* file);", "std::FILE. of `file` has no Python form"),
        ("std::pair<Tensor, int> f(const Tensor& x);", "its result .* has no Python form"),
        ("/// Python likes it.\nTensor f(const Tensor& x);", "not one of the known forms"),
        ("/// Python takes the options from `y` on by keyword only.\nTensor f(const Tensor& x);", "no option `y`"),
    ],
)
def test_the_generator_names_what_it_cannot_bind(declaration, message, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    import python_bindings

    (tmp_path / "f.h").write_text(f"namespace kiln {{\n{declaration}\n}}\n")
    with pytest.raises(SystemExit, match=message):
        python_bindings.add_declarations(python_bindings.Api([tmp_path / "f.h"]))


def test_everything_public_has_a_docstring():
    undocumented = [
        f"{owner.__name__}.{name}"
        for owner in (kiln, kiln.Tensor, kiln.device)
        for name, member in inspect.getmembers(owner)
        if not name.startswith("_") and not member.__doc__
    ]
    assert undocumented == []


def test_the_public_names_of_the_release_are_all_there():
    """No name may go. A new one needs no line in public_names.txt."""
    owners = {"kiln": kiln, "Tensor": kiln.Tensor, "Module": kiln.nn.Module, "Optimizer": kiln.optim.Optimizer}
    found = {label: [name for name in dir(owner) if name[0] != "_"] for label, owner in owners.items()}
    found |= {module.__name__: module.__all__ for module in (kiln.io, kiln.nn, kiln.nn.utils, kiln.optim)}
    paragraphs = (Path(__file__).parent / "public_names.txt").read_text().split("\n\n")
    listed = {label: set(names.split()) for label, names in (paragraph.split(":") for paragraph in paragraphs)}
    assert [f"{label}.{name}" for label, names in listed.items() for name in names - set(found[label])] == []


def test_the_version_is_the_same_everywhere():
    assert f"project(kiln VERSION {kiln.__version__} " in (ROOT / "CMakeLists.txt").read_text()
    assert f'version = "{kiln.__version__}"' in (ROOT / "pyproject.toml").read_text()


def compare_with_stubs(owner, body):
    """mypy.stubtest cannot read pybind11's signatures, so this counts the arguments in its docstrings."""
    stubs = {node.name: node for node in body if isinstance(node, (ast.FunctionDef, ast.ClassDef))}
    names = {*stubs, *(node.target.id for node in body if isinstance(node, ast.AnnAssign))}
    assert {name for name in names if name[0] != "_"} == {name for name in vars(owner) if name[0] != "_"}, owner
    for name, stub in stubs.items():
        real = getattr(owner, name)
        if isinstance(stub, ast.ClassDef):
            compare_with_stubs(real, stub.body)
        elif not stub.decorator_list and (real.__doc__ or "").startswith(f"{name}("):
            count = len(re.findall(r"(?:\(|, )\*{0,2}\w+: ", real.__doc__.partition("\n")[0]))
            assert count == len(stub.args.posonlyargs + stub.args.args + stub.args.kwonlyargs), name


def test_the_stubs_match_the_extension():
    package = Path(kiln.__file__).parent
    assert (package / "py.typed").exists()
    text = (package / "_kiln.pyi").read_text() + (package / "_kiln_generated.pyi").read_text()
    compare_with_stubs(kiln._kiln, ast.parse(text).body)


def test_factories_take_pytorchs_forms(device):
    assert kiln.zeros(2, 3).shape == kiln.ones((2, 3)).shape == kiln.rand(size=[2, 3]).shape == (2, 3)
    assert kiln.arange(3).tolist() == kiln.arange(end=3).tolist() == kiln.arange(0, 3, 1).tolist() == [0, 1, 2]
    assert kiln.randint(1, (2,)).tolist() == kiln.randint(1, size=(2,)).tolist() == [0, 0]
    assert kiln.randint(4, 5, (2,)).tolist() == [4, 4]
    assert kiln.eye(2, 3, device=device).tolist() == [[1, 0, 0], [0, 1, 0]]
    like = kiln.ones_like(kiln.arange(2, device=device), dtype=kiln.float64, requires_grad=True)
    assert (like.tolist(), like.dtype, like.device.type, like.requires_grad) == ([1, 1], kiln.float64, device, True)
    for call in (kiln.zeros, lambda: kiln.zeros(2.5), lambda: kiln.zeros(2, device=0), lambda: kiln.randint(3, 5)):
        with pytest.raises(TypeError):
            call()


def test_composed_functions(device):
    x = kiln.tensor([[1.0, 3.0], [0.0, 0.0]], device=device)
    assert (x.any(1).tolist(), x.all(0).tolist(), x.std(1, unbiased=False).tolist()) == ([1, 0], [0, 0], [1, 0])
    assert (x.max().item(), x.max(1).indices.tolist(), x.min(x.T).tolist()) == (3, [1, 0], [[1, 0], [0, 0]])
    assert kiln.sub(x, x, alpha=3).equal(-2 * x)
    assert (x.allclose(x + 1e-9), x.allclose(x + 1e-3)) == (True, False)
    assert [part.tolist() for part in x.split(split_size=1, dim=1)] == [[[1], [0]], [[3], [0]]]
    assert x.sum(dtype=kiln.int32).dtype is kiln.int32
    assert kiln.one_hot(x[0].long()).tolist() == [[0, 1, 0, 0], [0, 0, 0, 1]]
    with pytest.raises(TypeError):
        x.var(False)  # PyTorch's old `unbiased`, which must not pass for dimension 0
