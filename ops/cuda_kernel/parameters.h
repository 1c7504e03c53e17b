#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "kiln/ops/operand.h"

namespace kiln::detail {

/// A parameter of a kernel that was compiled from its source.
struct KernelParameter {
  std::string spelling;  // of its type
  bool is_pointer = false;
  bool is_written = false;
  /// Of the number, or of what it points to.
  std::optional<DType> dtype = {};  // none for a type that no tensor has, such as void
  size_t size = 1, alignment = 1;
  enum class Kind { floating, signed_integer, unsigned_integer, boolean } kind = Kind::floating;

  /// An error unless this parameter, which is the kernel's number `index`, can take the argument.
  void check(size_t index, const Operand& argument) const;
  /// Writes a number as this type.
  void store(Scalar number, std::byte* to) const;
};

/// From the symbol of a template's instance, whose arguments are their types. An error if one cannot be given.
std::vector<KernelParameter> parameters_in(const std::string& symbol);

}  // namespace kiln::detail
