#pragma once

#include <pybind11/pybind11.h>

namespace kiln::python {

/// What the package's Python files define and the conversions need. They set it on import, and it is never freed.
struct PythonTypes {
  pybind11::handle tensor;       ///< The class `Tensor`.
  pybind11::handle dtypes;       ///< A tuple of each `dtype`, in the order of `DType`.
  pybind11::handle parse_dtype;  ///< Gives the `dtype` for a name or a NumPy dtype.
  pybind11::handle device;       ///< The class `device`.
};

inline PythonTypes python_types;

}  // namespace kiln::python
