#include "bindings.h"

namespace kiln::python {

void bind_dlpack(py::module_& /*module*/) {}

}  // namespace kiln::python
