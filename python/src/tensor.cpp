// `TensorBase`, the Python object that holds a Tensor, and the functions that the class `Tensor` makes its methods of.
// It is a plain CPython type, so that C++ can make instances of that subclass, and quickly.

#include <algorithm>
#include <unordered_map>

#include "bindings.h"
#include "kiln/kernel/dtypes.h"
#include "kiln/kernel/require.h"

namespace kiln::python {
namespace {

struct TensorObject {
  PyObject base;
  Tensor tensor;
};

PyTypeObject* base_type = nullptr;

// The Python object of each tensor that has one, so that `is`, sets and dicts see a tied weight as one.
auto& objects = *new std::unordered_map<const void*, PyObject*>;

// The shape lies in the record that all handles of a tensor share.
const void* identity(const Tensor& tensor) { return &tensor.shape(); }

void deallocate(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  Tensor& tensor = reinterpret_cast<TensorObject*>(self)->tensor;
  const auto entry = objects.find(identity(tensor));
  if (entry != objects.end() && entry->second == self) objects.erase(entry);
  tensor.~Tensor();
  type->tp_free(self);
  Py_DECREF(type);
}

PyObject* refuse_new(PyTypeObject*, PyObject*, PyObject*) {
  PyErr_SetString(PyExc_TypeError, "make a Tensor with kiln.tensor(data), or a factory such as kiln.zeros");
  return nullptr;
}

py::handle make_base_type() {
  PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(refuse_new)},
                         {Py_tp_dealloc, reinterpret_cast<void*>(deallocate)},
                         {0, nullptr}};
  PyType_Spec spec{"kiln._kiln.TensorBase", sizeof(TensorObject), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
  PyObject* type = PyType_FromSpec(&spec);
  if (type == nullptr) throw py::error_already_set();
  base_type = reinterpret_cast<PyTypeObject*>(type);
  return type;
}

// Both buffers are C-contiguous NumPy arrays in the machine's byte order.

Tensor from_buffer(const py::buffer& buffer, const Shape& shape, DType stored, DType dtype, Device device) {
  const py::buffer_info info = buffer.request();
  const ReleaseGil released;
  return detail::from_host(info.ptr, static_cast<size_t>(info.size), stored, shape, {dtype, device});
}

void to_buffer(const Tensor& tensor, const py::buffer& buffer) {
  const py::buffer_info info = buffer.request(true);
  const ReleaseGil released;
  DType dtype = tensor.dtype();
  if (dtype == DType::bf16) dtype = DType::f32;    // NumPy has no bf16
  if (dtype == DType::boolean) dtype = DType::u8;  // vector<bool> would pack its bits
  with_dtype(dtype, [&]<class T>() { std::ranges::copy(tensor.to_vector<T>(), static_cast<T*>(info.ptr)); });
}

Scalar item(const Tensor& tensor) {
  if (is_floating(tensor.dtype())) return tensor.item<double>();
  if (tensor.dtype() == DType::boolean) return tensor.item<bool>();
  return tensor.item<int64_t>();
}

std::string describe(const Tensor& tensor) { return detail::concat(tensor); }

void backward(const Tensor& tensor, const Tensor& upstream, bool retain_graph, bool create_graph) {
  tensor.backward(upstream, {retain_graph, create_graph});
}

TensorList gradients(const TensorList& outputs, const TensorList& inputs, const TensorList& grad_outputs,
                     bool retain_graph, bool create_graph, bool allow_unused) {
  return grad(outputs, inputs, {grad_outputs, retain_graph, create_graph, allow_unused});
}

// Returns the function that removes the hook.
py::object add_hook(const Tensor& tensor, const py::function& hook) {
  const HookHandle handle = register_hook(
      tensor, GradHook([function = share(hook)](const Tensor& gradient) {
        const AcquireGil gil;
        const py::object result = (*function)(gradient);
        if (auto replacement = from_python<Tensor>(result)) return *replacement;
        throw py::type_error(std::string("a hook must return a Tensor or None, not ") + Py_TYPE(result.ptr())->tp_name);
      }));
  return py::cpp_function([handle] { handle.remove(); });
}

// A Python key, as `index` and `index_put_` take it.

/// `convert` makes an int or a tensor of anything else, such as a list or a NumPy array, or raises.
indexing::TensorIndex part_of_key(py::handle item, py::handle convert) {
  if (PyLong_CheckExact(item.ptr())) {
    int overflow = 0;
    const int64_t entry = PyLong_AsLongLongAndOverflow(item.ptr(), &overflow);
    if (overflow != 0) throw IndexingError("index " + std::string(py::str(item)) + " is out of range");
    return entry;
  }
  if (PySlice_Check(item.ptr())) {
    Py_ssize_t start = 0, stop = 0, step = 0;
    if (PySlice_Unpack(item.ptr(), &start, &stop, &step) != 0) throw py::error_already_set();
    return indexing::Slice{start, stop, step};
  }
  if (item.is_none()) return indexing::None;
  if (item.ptr() == Py_Ellipsis) return indexing::Ellipsis;
  if (const Tensor* tensor = tensor_in(item)) return *tensor;
  return part_of_key(convert(item), convert);
}

std::vector<indexing::TensorIndex> key_of(py::handle key, py::handle convert) {
  if (!py::isinstance<py::tuple>(key)) return {part_of_key(key, convert)};
  std::vector<indexing::TensorIndex> parts;
  for (const py::handle item : py::reinterpret_borrow<py::tuple>(key)) parts.push_back(part_of_key(item, convert));
  return parts;
}

Tensor get_item(const Tensor& x, py::handle key, py::handle convert) {
  const auto parts = key_of(key, convert);
  const ReleaseGil released;
  return kiln::index(x, parts);
}

void set_item(const Tensor& x, py::handle key, py::handle convert, const Operand& value) {
  const auto parts = key_of(key, convert);
  const ReleaseGil released;
  index_put_(x, parts, value);
}

}  // namespace

const Tensor* tensor_in(py::handle object) {
  if (PyObject_TypeCheck(object.ptr(), base_type) == 0) return nullptr;
  return &reinterpret_cast<TensorObject*>(object.ptr())->tensor;
}

template <>
std::optional<Tensor> from_python(py::handle object) {
  if (const Tensor* tensor = tensor_in(object)) return *tensor;
  return object.is_none() ? std::optional(Tensor()) : std::nullopt;
}

template <>
py::object to_python(const Tensor& value) {
  if (!value.defined()) return py::none();
  const auto known = objects.find(identity(value));
  // An object with no references is being destroyed, and this is a callback of a weak reference to it.
  if (known != objects.end() && Py_REFCNT(known->second) > 0) return py::reinterpret_borrow<py::object>(known->second);
  auto* type = reinterpret_cast<PyTypeObject*>(python_types.tensor.ptr());
  auto object = py::reinterpret_steal<py::object>(type->tp_alloc(type, 0));
  if (!object) throw py::error_already_set();
  new (&reinterpret_cast<TensorObject*>(object.ptr())->tensor) Tensor(value);
  objects[identity(value)] = object.ptr();
  return object;
}

void bind_tensor(py::module_& module) {
  module.attr("TensorBase") = make_base_type();
  module.def("from_buffer", from_buffer);
  module.def("to_buffer", to_buffer);
  module.def("item", item, WithoutGil());
  module.def("describe", describe, WithoutGil());

  module.def("shape", &Tensor::shape);
  module.def("strides", &Tensor::strides);
  module.def("dtype_of", &Tensor::dtype);
  module.def("device_of", &Tensor::device);
  module.def("is_contiguous", &Tensor::is_contiguous);
  module.def("requires_grad", &Tensor::requires_grad);
  module.def("is_leaf", &Tensor::is_leaf);
  module.def("data_ptr", [](const Tensor& x) { return reinterpret_cast<uintptr_t>(x.raw_data()); });

  module.def("get_item", get_item);
  module.def("set_item", set_item);
  module.def("view", &Tensor::view, WithoutGil());
  module.def("expand", &Tensor::expand, WithoutGil());

  module.def("to_dtype", static_cast<Tensor (Tensor::*)(DType) const>(&Tensor::to), WithoutGil());
  module.def("to_device", static_cast<Tensor (Tensor::*)(Device) const>(&Tensor::to), WithoutGil());
  module.def("contiguous", &Tensor::contiguous, WithoutGil());
  module.def("copy_", &Tensor::copy_, WithoutGil());
  module.def("fill_", &Tensor::fill_, WithoutGil());
  module.def("add_", &kiln::operator+=, WithoutGil());
  module.def("sub_", &kiln::operator-=, WithoutGil());
  module.def("mul_", &kiln::operator*=, WithoutGil());
  module.def("div_", &kiln::operator/=, WithoutGil());

  module.def("set_requires_grad", &Tensor::requires_grad_);
  module.def("get_grad", &Tensor::grad, WithoutGil());
  module.def("set_grad", &Tensor::set_grad);
  module.def("backward", backward, WithoutGil());
  module.def("grad", gradients, WithoutGil());
  module.def("register_hook", add_hook);
}

}  // namespace kiln::python
