#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "kiln/detail/tensor_access.h"
#include "kiln/state_dict.h"

namespace kiln::detail {

/// Whether both read the same elements in the same way, as a tensor and its `detach()` do.
inline bool are_tied(const Tensor& a, const Tensor& b) {
  return impl_of(a).storage == impl_of(b).storage && static_cast<const Layout&>(impl_of(a)) == impl_of(b);
}

/// Finds the names of a tensor from its elements.
class TensorNames {
 public:
  void add(const std::string& name, const Tensor& tensor) {
    entries_.emplace(&storage_of(tensor), std::pair(name, tensor));
  }
  void add(const std::string& prefix, const StateDict& state) {
    for (const auto& [name, tensor] : state) add(prefix + name, tensor);
  }

  /// In the order in which they were added.
  std::vector<std::string> of(const Tensor& tensor) const {
    std::vector<std::string> names;
    for (auto [entry, end] = entries_.equal_range(&storage_of(tensor)); entry != end; ++entry) {
      if (are_tied(entry->second.second, tensor)) names.push_back(entry->second.first);
    }
    return names;
  }

 private:
  std::multimap<const Storage*, std::pair<std::string, Tensor>> entries_;
};

}  // namespace kiln::detail
