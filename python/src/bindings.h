#pragma once

/// What every file of the extension includes: the conversions between kiln's values and Python's, and the GIL guards.
/// The extension takes its arguments by position; names, defaults and docstrings are in the package's Python files.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <initializer_list>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "gil.h"
#include "kiln/kiln.h"

namespace kiln::python {

namespace py = pybind11;

void bind_tensor(py::module_& module);
void bind_nn(py::module_& module);
void bind_optim(py::module_& module);
void bind_data(py::module_& module);
void bind_derivatives(py::module_& module);
void bind_custom(py::module_& module);
void bind_compile(py::module_& module);
void bind_onnx(py::module_& module);
void bind_gradcheck(py::module_& module);
void bind_registry(py::module_& module);
void bind_io(py::module_& module);
void bind_watching(py::module_& module);
void bind_dlpack(py::module_& module);
void bind_generated(py::module_& module);  ///< Written by scripts/python_bindings.py.

/// What the package's Python files define and the conversions need. They set it on import, and it is never freed.
struct PythonTypes {
  py::handle tensor;       ///< The class `Tensor`.
  py::handle dtypes;       ///< A tuple of each `dtype`, in the order of `DType`.
  py::handle parse_dtype;  ///< Gives the `dtype` for a name or a NumPy dtype.
  py::handle device;       ///< The class `device`.
};
inline PythonTypes python_types;

/// The last argument of a `def` whose function touches no Python object.
using WithoutGil = py::call_guard<ReleaseGil>;

/// A Python object for C++ to keep, as in a std::function: it may be copied and dropped without the GIL, and after
/// the interpreter has gone. Using the object needs an `AcquireGil`.
using SharedObject = std::shared_ptr<py::object>;
SharedObject share(py::object object);

/// Calls a Python function from code that may have released the GIL.
template <class Result, class... Arguments>
Result call_with_gil(py::handle function, const Arguments&... arguments) {
  const AcquireGil gil;
  return function(arguments...).template cast<Result>();
}

/// The result of `body`, which runs without the GIL.
template <class Body>
auto without_gil(const Body& body) {
  const ReleaseGil released;
  return body();
}

/// A list of `convert(item)` for each item.
template <class Item, class Convert>
py::list list_of(const std::vector<Item>& items, Convert convert) {
  py::list list;
  for (const Item& item : items) list.append(convert(item));
  return list;
}

/// The place of `given` among the names of an enumeration's values; an error about `what` if it is none of them.
size_t choice(std::string_view given, const char* what, std::initializer_list<std::string_view> names);

/// The tensor inside a `kiln.Tensor`; null for any other object.
const Tensor* tensor_in(py::handle object);

/// Nothing if the object is of the wrong type; an exception if it is of the right type but has a bad value.
template <class T>
std::optional<T> from_python(py::handle object);
template <class T>
py::object to_python(const T& value);

template <class T>
struct Caster {
  std::optional<T> value;

  bool load(py::handle object, bool /*convert*/) { return (value = from_python<T>(object)).has_value(); }
  static py::handle cast(const T& source, py::return_value_policy, py::handle) { return to_python(source).release(); }

  template <class U>
  using cast_op_type = py::detail::movable_cast_op_type<U>;
  operator T*() { return &*value; }
  operator T&() { return *value; }
  operator T&&() && { return std::move(*value); }
};

}  // namespace kiln::python

#define KILN_PYTHON_CASTER(Type, python_name)                                               \
  template <>                                                                               \
  std::optional<kiln::Type> kiln::python::from_python<kiln::Type>(pybind11::handle object); \
  template <>                                                                               \
  pybind11::object kiln::python::to_python<kiln::Type>(const kiln::Type& value);            \
  template <>                                                                               \
  struct pybind11::detail::type_caster<kiln::Type> : kiln::python::Caster<kiln::Type> {     \
    static constexpr auto name = const_name(python_name);                                   \
  }

// Both ways. None is the undefined tensor, and handles of one tensor are one Python object.
KILN_PYTHON_CASTER(Tensor, "Tensor");
KILN_PYTHON_CASTER(Shape, "int | Sequence[int]");
KILN_PYTHON_CASTER(DType, "dtype | str");
KILN_PYTHON_CASTER(Device, "device | str");
KILN_PYTHON_CASTER(Scalar, "float");

// Only to Python, as the classes that scripts/python_structs.py writes.
KILN_PYTHON_CASTER(CheckOpReport, "CheckOpReport");
KILN_PYTHON_CASTER(CompileStats, "CompileStats");
KILN_PYTHON_CASTER(GradcheckReport, "GradcheckReport");
KILN_PYTHON_CASTER(MemoryStats, "MemoryStats");
KILN_PYTHON_CASTER(RandomState, "RandomState");

// Only from Python.
KILN_PYTHON_CASTER(Dims, "int | Sequence[int] | None");
KILN_PYTHON_CASTER(Operand, "Tensor | float");
KILN_PYTHON_CASTER(Size2d, "int | tuple[int, int]");
KILN_PYTHON_CASTER(Padding, "int | tuple[int, int] | str");
KILN_PYTHON_CASTER(Padding3d, "int | Sequence[int] | str");
KILN_PYTHON_CASTER(AxisSizes, "int | Sequence[int] | None");
KILN_PYTHON_CASTER(AxisFactors, "float | Sequence[float] | None");
