// DLPack's capsules. The rest of its Python protocol is in kiln/_dlpack.py.

#include "kiln/dlpack.h"

#include "bindings.h"

namespace kiln::python {
namespace {

// A consumer takes a capsule's content over by giving it the second name.
template <class Managed>
constexpr const char* fresh_name = detail::is_versioned<Managed> ? "dltensor_versioned" : "dltensor";
template <class Managed>
constexpr const char* used_name = detail::is_versioned<Managed> ? "used_dltensor_versioned" : "used_dltensor";

template <class Managed>
Managed* content_of(PyObject* capsule) {
  const char* name = fresh_name<Managed>;
  return PyCapsule_IsValid(capsule, name) != 0 ? static_cast<Managed*>(PyCapsule_GetPointer(capsule, name)) : nullptr;
}

// A tensor holds no Python object, so its deleter needs no GIL. That of an array inside it takes the GIL itself.
template <class Managed>
py::object capsule_of(Managed* managed) {
  PyObject* capsule = PyCapsule_New(managed, fresh_name<Managed>, [](PyObject* self) {
    const py::error_scope pending;
    if (auto* unused = content_of<Managed>(self)) unused->deleter(unused);
  });
  if (capsule == nullptr) {
    managed->deleter(managed);
    throw py::error_already_set();
  }
  return py::reinterpret_steal<py::object>(capsule);
}

py::object to_capsule(const Tensor& tensor, std::optional<uintptr_t> stream, bool is_versioned, bool is_copied) {
  ToDLPackOptions options{.stream = std::nullopt};
  if (stream) options.stream = reinterpret_cast<void*>(*stream);  // NOLINT(performance-no-int-to-ptr)
  if (!is_versioned) return capsule_of(to_dlpack<DLManagedTensor>(tensor, options));
  DLManagedTensorVersioned* managed = to_dlpack(tensor, options);
  if (is_copied) managed->flags |= DLPACK_FLAG_BITMASK_IS_COPIED;
  return capsule_of(managed);
}

template <class Managed>
Tensor consume(py::handle capsule, std::optional<bool> copy) {
  auto* managed = content_of<Managed>(capsule.ptr());
  if (managed == nullptr) return {};
  PyCapsule_SetName(capsule.ptr(), used_name<Managed>);
  const ReleaseGil released;
  return from_dlpack(managed, {.copy = copy});
}

Tensor from_capsule(py::handle capsule, std::optional<bool> copy) {
  const Tensor tensor = consume<DLManagedTensorVersioned>(capsule, copy);
  return tensor.defined() ? tensor : consume<DLManagedTensor>(capsule, copy);
}

}  // namespace

void bind_dlpack(py::module_& module) {
  module.attr("dlpack_version") = py::make_tuple(DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION);
  module.def("to_capsule", to_capsule);
  module.def("from_capsule", from_capsule);
  module.def("dlpack_device", [](Device device) {
    return py::make_tuple(static_cast<int>(dlpack_device(device).device_type), device.index());
  });
  module.def("device_from_dlpack", [](int type, int index) {
    return device_from_dlpack({static_cast<DLDeviceType>(type), index});
  });
  module.def("current_stream",
             [](Device device) { return reinterpret_cast<uintptr_t>(Stream::current(device).handle()); });
}

}  // namespace kiln::python
