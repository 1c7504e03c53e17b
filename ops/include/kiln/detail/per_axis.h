#pragma once

#include <string_view>
#include <vector>

#include "kiln/kernel/require.h"
#include "kiln/ops/window.h"

namespace kiln::detail {

/// A number for each of `axes` dimensions; an error about `function`'s argument `name` if there are too few or many.
template <class T>
std::vector<T> for_axes(std::string_view function, const char* name, const PerAxis<T>& given, size_t axes) {
  const std::vector<T>& values = given.values;
  require_in(function, values.size() == 1 || values.size() == axes, name, " needs one number",
             axes > 1 ? concat(" or ", axes) : "", ", but has ", values.size());
  return values.size() == 1 ? std::vector<T>(axes, values[0]) : values;
}

}  // namespace kiln::detail
