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
    py::object value = values_[name];
    if constexpr (std::is_same_v<T, std::vector<std::string>>) {  // one string stands for a list of it
      if (py::isinstance<py::str>(value)) value = py::make_tuple(value);
      if (py::isinstance<py::iterable>(value)) value = py::list(value);
    }
    // Converting would truncate an integer, and take pandas's header=0, which means the first row, for False.
    constexpr bool is_exact = (std::is_integral_v<T> && !std::is_same_v<T, bool>) ||
                              std::is_same_v<T, std::optional<int64_t>> || std::is_same_v<T, std::optional<bool>>;
    const bool is_no_character = std::is_same_v<T, std::optional<char>> && py::len(py::str(value)) != 1;
    py::detail::make_caster<T> caster;
    if (is_no_character || !caster.load(value, !is_exact))
      throw py::type_error(function_ + ": " + name + " cannot be " + std::string(py::repr(value)));
    return py::detail::cast_op<T>(std::move(caster));
  }

  /// Sets a member of a struct of options, unless it is given as None. It returns true.
  template <class T>
  bool read(const char* name, T& member) const {
    if (!values_[name].is_none()) member = get<T>(name);
    return true;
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

/// A struct of options with the members that `given` names. scripts/python_bindings.py writes each `set_option`.
template <class Struct>
Struct options_from(const std::string& function, const py::dict& given) {
  bool set_option(const Options& o, const std::string& name, Struct& into);
  const Options o(function, given);
  Struct options;
  for (const auto& entry : given) {
    const auto name = entry.first.cast<std::string>();
    if (!set_option(o, name, options))
      throw py::type_error(detail::concat(function, ": got an unexpected keyword argument ", name));
  }
  return options;
}

}  // namespace kiln::python
