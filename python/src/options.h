#pragma once

#include <optional>
#include <string>
#include <type_traits>
#include <utility>

#include "bindings.h"
#include "kiln/kernel/require.h"

namespace kiln::python {

/// A Python function's keyword arguments. One of the wrong type is a TypeError that names it.
class Options {
 public:
  Options(std::string function, py::dict values) : function_(std::move(function)), values_(std::move(values)) {}

  template <class T>
  T get(const char* name) const {
    const py::object value = values_[name];
    py::detail::make_caster<T> caster;
    constexpr bool is_integer =
        (std::is_integral_v<T> && !std::is_same_v<T, bool>) || std::is_same_v<T, std::optional<int64_t>>;
    if (!caster.load(value, !is_integer)) {  // converting an integer would truncate
      throw py::type_error(function_ + ": " + name + " cannot be " + std::string(py::repr(value)));
    }
    return py::detail::cast_op<T>(std::move(caster));
  }

  /// Nothing for None.
  template <class T>
  std::optional<T> maybe(const char* name) const {
    return values_[name].is_none() ? std::nullopt : std::optional(get<T>(name));
  }

  /// A size along the only dimension of a window: a number, or a sequence of one.
  int64_t length(const char* name) const {
    const auto sizes = get<Shape>(name);
    require_in(function_, sizes.rank() == 1, name, " needs one number but got ", sizes);
    return sizes[0];
  }

 private:
  std::string function_;
  py::dict values_;
};

}  // namespace kiln::python
