#pragma once

#include <array>
#include <string_view>

namespace kiln::detail::derived {

/// What one operand's change adds to that of a primitive's result, as expressions. In them the operands are `a`, `b`
/// and `c`, the result is `y`, and the operand's change is `d`.
struct Slope {
  const char* change = nullptr;  // null: none
  /// Where this is false the change is 0, whatever `change` would give. Null: nowhere.
  const char* condition = nullptr;
};

/// A function whose derivative is known.
struct Primitive {
  std::string_view name;
  const char* source;  // of its functor
  int arity;
  double (*apply)(const double* operands);
  bool is_op;  // whether a built-in op has this name and functor, and so a vectorised loop
  std::array<Slope, 2> slopes;
};

/// A function that stands for an expression in others, of the operands `a`, `b` and `c`.
struct Shorthand {
  std::string_view name;
  int arity;
  const char* expression;
};

/// Null if there is none of this name.
const Primitive* find_primitive(std::string_view name);
const Shorthand* find_shorthand(std::string_view name);

}  // namespace kiln::detail::derived
