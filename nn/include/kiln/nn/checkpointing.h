#pragma once

#include <functional>
#include <type_traits>
#include <utility>

#include "kiln/nn/module.h"

namespace kiln::detail {
TensorList run_checkpointed(std::function<TensorList(const TensorList&)> function, const TensorList& inputs);
}

namespace kiln::nn {

/// Activation checkpointing: gives `function(inputs...)`, but frees what the tape would keep of it, and runs it again
/// in the backward pass. It takes tensors, and returns a Tensor or a TensorList. The second run has the same random
/// draws and `Autocast`, and leaves batch norm's running statistics alone.
///
/// A module is held by reference. Any other function is copied, and what it captures by reference must live until the
/// backward pass.
template <class Function, class... Inputs>
auto checkpoint(Function&& function, const Inputs&... inputs) {
  using Result = std::invoke_result_t<Function&, const Inputs&...>;
  static_assert(std::is_same_v<Result, Tensor> || std::is_same_v<Result, TensorList>,
                "the function returns a Tensor or a TensorList");
  constexpr bool is_module = std::is_base_of_v<Module, std::decay_t<Function>>;
  static_assert(!is_module || std::is_lvalue_reference_v<Function>, "the module must live until the backward pass");
  using Held =
      std::conditional_t<is_module, std::reference_wrapper<std::remove_reference_t<Function>>, std::decay_t<Function>>;
  auto run = [held = Held(std::forward<Function>(function))](const TensorList& list) mutable {
    return [&]<size_t... I>(std::index_sequence<I...>) { return TensorList{held(list[I]...)}; }
    (std::index_sequence_for<Inputs...>());
  };
  TensorList outputs = detail::run_checkpointed(std::move(run), {inputs...});
  if constexpr (std::is_same_v<Result, Tensor>) {
    return std::move(outputs[0]);
  } else {
    return outputs;
  }
}

/// Whether this thread is in the second run of a `checkpoint`. A module that updates a buffer of its own asks this, so
/// as to do it once.
bool is_recomputing();

}  // namespace kiln::nn
