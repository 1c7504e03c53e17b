#include "bindings.h"

namespace kiln::python {

void bind_compile(py::module_& /*module*/) {}

}  // namespace kiln::python
