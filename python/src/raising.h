#pragma once

#include <exception>

#include "bindings.h"

/// Calling a Python function from C++ that catches its errors, as the checks and the exporter do.
namespace kiln::python {

/// An exception that a Python function raised. C++ treats it as one of its own, such as an op's refusal of f64.
template <class Base>
struct Raised : Base, std::nested_exception {
  using Base::Base;
};

/// One such as KeyboardInterrupt, which nothing may take for a finding, or for a size that does not suit.
struct Interrupted : std::nested_exception {};

/// With `may_raise_any`, every Exception counts as a kiln.Error does.
inline TensorList call_python(py::handle function, const TensorList& inputs, bool may_raise_any) {
  const AcquireGil gil;
  try {
    return function(inputs).cast<TensorList>();
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw Interrupted();
    const py::module_ extension = py::module_::import("kiln._kiln");
    if (error.matches(extension.attr("OutOfMemory"))) throw Raised<OutOfMemory>(py::str(error.value()));
    if (error.matches(extension.attr("Error"))) throw Raised<Error>(py::str(error.value()));
    if (may_raise_any) throw Raised<Error>(py::str("{}: {}").format(error.type().attr("__name__"), error.value()));
    throw;
  }
}

/// Runs `body` without the GIL. What a Python function raised comes out as itself, with its traceback.
template <class Body>
auto run_released(const Body& body) {
  try {
    return without_gil(body);
  } catch (const std::nested_exception& raised) {
    raised.rethrow_nested();
  }
}

}  // namespace kiln::python
