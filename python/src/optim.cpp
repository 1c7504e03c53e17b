#include "bindings.h"

namespace kiln::python {

void bind_optim(py::module_& /*module*/) {}

}  // namespace kiln::python
