#include "bindings.h"

namespace kiln::python {

void bind_ops(py::module_& /*module*/) {}

}  // namespace kiln::python
