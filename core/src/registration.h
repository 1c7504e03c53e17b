#pragma once

#include <string>
#include <utility>
#include <vector>

#include "kiln/kernel/op.h"

namespace kiln::detail {

/// What a shared library's initialisers registered. No exception can leave those, so while one of these is current,
/// `define_op` and `add_kernel` note their errors in it, and return stand-ins.
struct Registration {
  std::vector<const Op*> ops;
  std::vector<std::pair<std::string, const Kernel*>> kernels;    // of `add_kernel`, each with its op's name
  std::vector<std::pair<std::string, const Kernel*>> displaced;  // by `retire_kernel`
  std::vector<std::string> errors;

  /// This thread's, or null.
  static Registration*& current();
  /// Notes an error for each kernel whose op is not defined.
  void check_kernels();
  /// Takes the ops and kernels off the registry. They stay alive, since the library refers to them.
  void undo();
};

}  // namespace kiln::detail
