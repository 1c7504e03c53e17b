#include <initializer_list>
#include <string>
#include <string_view>

#include "bindings.h"

namespace kiln::python {
namespace {

std::optional<int64_t> integer_in(py::handle object) {
  if (PyIndex_Check(object.ptr()) == 0 || PyBool_Check(object.ptr())) return {};
  const int64_t value = PyLong_AsLongLong(object.ptr());
  if (value == -1 && PyErr_Occurred() != nullptr) throw py::error_already_set();
  return value;
}

}  // namespace

size_t choice(std::string_view given, const char* what, std::initializer_list<std::string_view> names) {
  std::string known;
  for (const std::string_view& name : names) {
    if (name == given) return &name - names.begin();
    known.append(known.empty() ? "'" : ", '").append(name).append("'");
  }
  throw Error(std::string(what) + " is '" + std::string(given) + "' but must be one of " + known);
}

SharedObject share(py::object object) {
  return {new py::object(std::move(object)), [](py::object* shared) {
            if (Py_IsInitialized() != 0) {
              const AcquireGil gil;
              *shared = py::object();
            }
            shared->release();
            delete shared;
          }};
}

template <>
std::optional<Shape> from_python(py::handle object) {
  if (!py::isinstance<py::tuple>(object) && !py::isinstance<py::list>(object) && !PyRange_Check(object.ptr())) {
    const auto size = integer_in(object);
    return size ? std::optional(Shape{*size}) : std::nullopt;
  }
  Shape shape;
  for (const py::handle item : object) {
    const auto size = integer_in(item);
    if (!size) return {};
    shape.push_back(*size);
  }
  return shape;
}

template <>
py::object to_python(const Shape& value) {
  py::tuple sizes(value.rank());
  for (int i = 0; i < value.rank(); ++i) sizes[i] = py::int_(value[i]);
  return sizes;
}

template <>
std::optional<Dims> from_python(py::handle object) {
  if (object.is_none()) return Dims();
  return from_python<Shape>(object);
}

template <>
std::optional<DType> from_python(py::handle object) {
  if (object.is_none()) return {};
  int index = 0;
  for (const py::handle dtype : py::reinterpret_borrow<py::tuple>(python_types.dtypes)) {
    if (dtype.is(object)) return static_cast<DType>(index);
    ++index;
  }
  return from_python<DType>(python_types.parse_dtype(object));
}

template <>
py::object to_python(const DType& value) {
  return py::reinterpret_borrow<py::tuple>(python_types.dtypes)[static_cast<size_t>(value)];
}

template <>
std::optional<Device> from_python(py::handle object) {
  if (!py::isinstance<py::str>(object) && !py::isinstance(object, python_types.device)) return {};
  return Device::parse(std::string(py::str(object)));
}

template <>
py::object to_python(const Device& value) {
  return python_types.device(to_string(value));
}

template <>
std::optional<Scalar> from_python(py::handle object) {
  if (PyBool_Check(object.ptr())) return Scalar(object.ptr() == Py_True);
  if (PyFloat_Check(object.ptr())) return Scalar(PyFloat_AsDouble(object.ptr()));
  if (PyLong_Check(object.ptr())) return Scalar(*integer_in(object));

  // NumPy's scalars, and tensors of rank 0 that have no gradient to lose.
  const Tensor* tensor = tensor_in(object);
  if (tensor != nullptr && tensor->requires_grad()) return {};
  if (!py::getattr(object, "ndim", py::none()).equal(py::int_(0))) return {};
  const py::object item = object.attr("item")();
  return PyFloat_Check(item.ptr()) || PyLong_Check(item.ptr()) ? from_python<Scalar>(item) : std::nullopt;
}

template <>
py::object to_python(const Scalar& value) {
  if (value.dtype() == DType::boolean) return py::bool_(value.as<bool>());
  if (value.dtype() == DType::i64) return py::int_(value.as<int64_t>());
  return py::float_(value.as<double>());
}

template <>
std::optional<Operand> from_python(py::handle object) {
  if (const Tensor* tensor = tensor_in(object)) return *tensor;
  return from_python<Scalar>(object);
}

template <>
std::optional<Size2d> from_python(py::handle object) {
  const auto sizes = from_python<Shape>(object);
  if (!sizes) return {};
  if (sizes->empty() || sizes->rank() > 2) {
    throw Error("a size along height and width needs one number or two, but got " + std::string(py::repr(object)));
  }
  return Size2d((*sizes)[0], (*sizes)[-1]);
}

template <>
std::optional<Padding> from_python(py::handle object) {
  if (!py::isinstance<py::str>(object)) return from_python<Size2d>(object);
  return choice(object.cast<std::string>(), "padding", {"valid", "same"}) == 1 ? Padding::same : 0;
}

template <>
std::optional<AxisSizes> from_python(py::handle object) {
  const auto sizes = from_python<Dims>(object);
  return sizes ? std::optional(AxisSizes(std::vector(sizes->begin(), sizes->end()))) : std::nullopt;
}

template <>
std::optional<AxisFactors> from_python(py::handle object) {
  if (object.is_none()) return AxisFactors();
  if (const auto factor = from_python<Scalar>(object)) return AxisFactors(factor->as<double>());
  py::detail::make_caster<std::vector<double>> factors;
  if (!factors.load(object, true)) return {};
  return AxisFactors(py::detail::cast_op<std::vector<double>>(std::move(factors)));
}

template <>
std::optional<Padding3d> from_python(py::handle object) {
  if (!py::isinstance<py::str>(object)) return from_python<AxisSizes>(object);
  return from_python<Padding>(object)->is_same() ? Padding3d(Padding::same) : Padding3d(0);
}

}  // namespace kiln::python
