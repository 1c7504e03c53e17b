#pragma once

#include "bindings.h"
#include "kiln/check_op.h"

namespace kiln::python {

/// A report crosses as nested tuples, in the order of its Python class's fields.
py::tuple fields_of(const CheckOpReport& report);

}  // namespace kiln::python
