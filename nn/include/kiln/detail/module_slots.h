#pragma once

#include <list>
#include <string>
#include <vector>

#include "kiln/nn/module.h"

namespace kiln::detail {

/// The places in a module that its public interface only reads.
struct ModuleSlots {
  /// Adds the place of each parameter and buffer, here and below. A const module gives them too, since its own
  /// `operator()` can assign to them through the references that it holds.
  static void collect(const nn::Module& module, std::vector<Tensor*>& found) {
    for (const auto* slots : {&module.parameters_, &module.buffers_}) {
      for (const nn::NamedTensor& slot : *slots) found.push_back(const_cast<Tensor*>(&slot.tensor));
    }
    for (const auto& child : module.children_) collect(*child.module, found);
  }

  /// Adds the flag that says whether a module is in training mode, here and below.
  static void collect_modes(const nn::Module& module, std::vector<bool*>& found) {
    if (module.training_ != nullptr) found.push_back(module.training_.get());
    for (const auto& child : module.children_) collect_modes(*child.module, found);
  }

  /// This module's own parameters or buffers, undefined ones too. A layer refers to them, so they must not be erased.
  static std::list<nn::NamedTensor>& own(nn::Module& module, bool parameters) {
    return parameters ? module.parameters_ : module.buffers_;
  }

  /// Lists a parameter whose real place is elsewhere, and changes nothing about it.
  static void list_parameter(nn::Module& module, const std::string& name, const Tensor& parameter) {
    module.parameters_.push_back({name, parameter});
  }

  /// For a module whose parent is not a C++ module, and so does not name it.
  static void set_path(nn::Module& module, const std::string& path) {
    module.path_ = path;
    module.name_children();
  }
};

}  // namespace kiln::detail
