#include "bindings.h"

namespace kiln::python {

void bind_nn(py::module_& /*module*/) {}

}  // namespace kiln::python
