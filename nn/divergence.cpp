#include "divergence.h"

#include <cmath>
#include <filesystem>

#include "kiln/io.h"
#include "kiln/kernel/require.h"
#include "kiln/ops/reduce.h"

namespace kiln::detail {

/// NaN, or else an infinity unless the role allows those, if the tensor holds one. Otherwise 0.
double DivergenceCheck::odd_value(const Tensor& tensor, Role role) {
  if (!is_floating(tensor.dtype()) || tensor.numel() == 0) return 0;
  const auto largest = amax(tensor.detach()).item<double>();
  if (role == Role::buffer) return std::isnan(largest) ? largest : 0;
  if (!std::isfinite(largest)) return largest;
  const auto smallest = amin(tensor.detach()).item<double>();
  return std::isfinite(smallest) ? 0 : smallest;
}

void DivergenceCheck::add(const std::string& name, const Tensor& tensor, Role role) {
  if (const double value = odd_value(tensor, role); value != 0) findings_.push_back({name, role, value});
}

void DivergenceCheck::add_module(const std::string& prefix, const nn::Module& module) {
  for (const auto& [name, parameter] : module.named_parameters()) add_parameter(prefix + name, parameter);
  for (const auto& [name, buffer] : module.named_buffers()) {
    const bool is_average = name.ends_with("running_mean") || name.ends_with("running_var");
    add(prefix + name, buffer, is_average ? Role::average : Role::buffer);
  }
}

void DivergenceCheck::add_optimizer_state(const std::string& prefix, const StateDict& state) {
  for (const auto& [name, tensor] : state) {
    if (!name.ends_with(".master_copy")) add(prefix + name, tensor, Role::average);  // that is as its parameter is
  }
}

void DivergenceCheck::require_sound(const std::string& function, const std::string& path) const {
  if (findings_.empty()) return;
  std::error_code error;
  const auto size = std::filesystem::file_size(path, error);
  const bool replaces = !error && size > 0;
  const StateDict previous = replaces ? io::load(path) : StateDict();

  constexpr int most_listed = 8;
  int count = 0;
  std::string list;
  for (const auto& [name, role, value] : findings_) {
    const bool may_be_meant = role != Role::parameter || value < 0;
    const auto before = previous.find(name);
    if (may_be_meant && (!replaces || (before != previous.end() && odd_value(before->second, role) != 0))) continue;
    if (++count <= most_listed)
      list += concat("\n  ", name, " holds ", std::isnan(value) ? "NaN" : value > 0 ? "inf" : "-inf");
  }
  if (count > most_listed) list += concat("\n  and ", count - most_listed, " more");
  require_in(function, count == 0,
             "the run holds values that are not finite, so nothing was written. If it has diverged, go back to the "
             "last checkpoint. If they are meant, a new file takes all but NaN and +inf in a parameter",
             list);
}

}  // namespace kiln::detail
