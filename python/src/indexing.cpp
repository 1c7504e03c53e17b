// A Python key, as `index` and `index_put_` take it.

#include <string>

#include "bindings.h"

namespace kiln::python {
namespace {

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

void bind_indexing(py::module_& module) {
  module.def("get_item", get_item);
  module.def("set_item", set_item);
}

}  // namespace kiln::python
