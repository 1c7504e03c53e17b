#include "bindings.h"

namespace kiln::python {

void bind_io(py::module_& /*module*/) {}

}  // namespace kiln::python
