#pragma once

#include <optional>
#include <string>
#include <type_traits>
#include <utility>

#include "bindings.h"

namespace kiln::python {

/// A Python function's keyword arguments. One of the wrong type is a TypeError that names it.
class Options {
 public:
  Options(std::string function, py::dict values) : function_(std::move(function)), values_(std::move(values)) {}

  template <class T>
  T get(const char* name) const {
    const py::object value = values_[name];
    py::detail::make_caster<T> caster;
    constexpr bool is_integer = std::is_integral_v<T> && !std::is_same_v<T, bool>;  // converting would truncate
    if (!caster.load(value, !is_integer)) {
      throw py::type_error(function_ + ": " + name + " cannot be " + std::string(py::repr(value)));
    }
    return py::detail::cast_op<T>(std::move(caster));
  }

  /// Nothing for None.
  template <class T>
  std::optional<T> maybe(const char* name) const {
    return values_[name].is_none() ? std::nullopt : std::optional(get<T>(name));
  }

 private:
  std::string function_;
  py::dict values_;
};

}  // namespace kiln::python
