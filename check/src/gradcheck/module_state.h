#pragma once

#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "kiln/nn/module.h"

namespace kiln::detail::gradients {

/// The parameters, then the buffers, of a module or of none. A tied tensor is listed once.
class ModuleState {
 public:
  explicit ModuleState(const nn::Module* module);

  const std::vector<nn::NamedTensor>& parameters() const { return parameters_; }
  const TensorList& tensors() const { return tensors_; }
  /// Copies of those; with `dtype`, the floating ones are converted to it.
  TensorList copies(std::optional<DType> dtype = {}) const;

  /// Makes the module's tensors read other elements until the scope ends, so that their own are never written.
  class Substitute {
   public:
    Substitute(const ModuleState& state, std::span<const Tensor> contents);
    ~Substitute();
    Substitute(const Substitute&) = delete;
    Substitute& operator=(const Substitute&) = delete;

   private:
    const ModuleState& state_;
  };

 private:
  std::vector<nn::NamedTensor> parameters_;
  TensorList tensors_;
  TensorList own_contents_;
  std::vector<std::pair<Tensor*, Tensor>> slots_;  // and what each held: a forward pass may assign to a buffer
};

}  // namespace kiln::detail::gradients
