#include "bindings.h"

namespace kiln::python {

void bind_check(py::module_& /*module*/) {}

}  // namespace kiln::python
