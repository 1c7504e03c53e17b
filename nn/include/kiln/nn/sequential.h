#pragma once

#include <functional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "kiln/nn/module.h"

namespace kiln::nn {

/// Runs layers one after another: modules, or any other callables, from a tensor to a tensor. Its children are named
/// "0", "1" and so on. `Sequential(Sequential(...))` is a move, as for any type: nest a lone one with `append`.
class Sequential : public Module {
 public:
  Sequential() = default;

  template <class... Layers>
  explicit Sequential(Layers... layers) {
    (append(std::move(layers)), ...);
  }

  /// Adds a last layer.
  template <class Layer>
  void append(Layer layer) {
    static_assert(std::is_invocable_r_v<Tensor, Layer&, const Tensor&>, "a layer takes a tensor and returns one");
    if constexpr (std::is_base_of_v<Module, Layer>) {
      Layer& child = add_module(std::to_string(size()), std::move(layer));
      layers_.push_back({&child, std::ref(child)});
    } else {
      append(Callable<Layer>(std::move(layer)));
    }
  }

  /// Puts a module of any type in place of layer `index`, which it destroys. See `nn::replace`.
  template <class M>
  M& replace(size_t index, M module) {
    M& child = replace_module(module_at(index), std::move(module));
    layers_[index] = {&child, std::ref(child)};
    return child;
  }

  /// The number of layers.
  size_t size() const { return layers_.size(); }

  /// Layer `index`; an error if there is none, or if it is not an `M`.
  template <class M = Module>
  M& at(size_t index) const {
    auto* layer = dynamic_cast<M*>(&module_at(index));
    if (layer == nullptr) fail_type(index);
    return *layer;
  }

  Tensor operator()(Tensor x) const;

 private:
  using Module::add_module;  // a child added so would never run

  template <class Function>
  struct Callable : Module {
    explicit Callable(Function wrapped) : function(std::move(wrapped)) {}
    Tensor operator()(const Tensor& x) { return function(x); }

    Function function;
  };

  struct Entry {
    Module* module;
    std::function<Tensor(const Tensor&)> run;
  };

  Module& module_at(size_t index) const;
  [[noreturn]] static void fail_type(size_t index);

  std::vector<Entry> layers_;
};

}  // namespace kiln::nn
