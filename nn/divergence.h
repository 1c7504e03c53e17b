#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kiln/nn/module.h"

namespace kiln::detail {

/// Keeps a run that has diverged, and so holds NaN or infinity, from being saved in place of a good one.
///
/// NaN and +infinity in a parameter are always an error. Other values may be there on purpose, as -infinity is among
/// the scores of forbidden transitions. Those are an error only in place of a file whose entry was free of them.
class DivergenceCheck {
 public:
  /// Each of these takes a part's tensors under their names in the file.
  void add_module(const std::string& prefix, const nn::Module& module);
  void add_parameter(const std::string& name, const Tensor& parameter) { add(name, parameter, Role::parameter); }
  void add_optimizer_state(const std::string& prefix, const StateDict& state);

  /// Throws an error that starts with `function` and lists the entries, unless they may be written to `path`.
  void require_sound(const std::string& function, const std::string& path) const;

 private:
  enum class Role : uint8_t {
    parameter,
    average,  // a batch norm's or an optimizer's, which should be finite
    buffer,   // any other, such as a mask, in which infinity is usual
  };
  struct Finding {
    std::string name;
    Role role;
    double value;
  };

  static double odd_value(const Tensor& tensor, Role role);
  void add(const std::string& name, const Tensor& tensor, Role role);

  std::vector<Finding> findings_;
};

}  // namespace kiln::detail
