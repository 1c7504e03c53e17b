#pragma once

#include <memory>
#include <string>
#include <type_traits>
#include <typeinfo>
#include <utility>

#include "kiln/nn/module.h"

namespace kiln::detail {

struct ModuleCopying {
  /// Gives `twin`, which must be built as `original` is, copies of its tensors, and its modes.
  static void copy(const nn::Module& original, nn::Module& twin);
  /// Prepares `successor` to take the place of `old`, which must be a `type`.
  static void hand_over(const nn::Module& old, nn::Module& successor, const std::type_info& type);
};

}  // namespace kiln::detail

namespace kiln::nn {

/// A module like this one, with copies of its parameters and buffers: on their devices, in their dtypes and layouts,
/// tied and frozen alike. A module's members are made by its constructor, so give that constructor's arguments, as in
/// `clone(net, 4, 2)`, or a new module of the same build, as in `clone(net, make_net())`. Any other build is an error.
template <class M, class... Arguments>
M clone(const M& module, Arguments&&... arguments) {
  static_assert(std::is_base_of_v<Module, M>, "clone takes a module");
  M twin(std::forward<Arguments>(arguments)...);
  detail::ModuleCopying::copy(module, twin);
  return twin;
}

/// Puts another module of the same type in a child's place, as in `replace(net.head, Linear(512, 10))`. References to
/// the child then name the new one, which stays on its own device. An optimizer that holds only the old parameters
/// refuses to step. For another type, `Sequential` and `ModuleList` have a `replace` of their own.
template <class M>
void replace(M& child, std::type_identity_t<M> module) {
  static_assert(std::is_base_of_v<Module, M> && std::is_nothrow_move_constructible_v<M>,
                "replace takes a module that moves without throwing");
  detail::ModuleCopying::hand_over(child, module, typeid(M));
  std::destroy_at(&child);  // its members are references, which no assignment can change
  std::construct_at(&child, std::move(module));
}

/// An exponential moving average of weights: sets each parameter of `average`, a clone of `model`, to
/// decay * itself + (1 - decay) * the model's, and copies the buffers. The average's parameters must be f32 or f64.
void update_moving_average(Module& average, const Module& model, double decay);

}  // namespace kiln::nn
