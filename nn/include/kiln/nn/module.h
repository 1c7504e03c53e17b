#pragma once

#include <iosfwd>
#include <list>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "kiln/state_dict.h"
#include "kiln/tensor.h"

namespace kiln::detail {
struct ModuleSlots;
struct ModuleCopying;
class ModuleSummary;
}  // namespace kiln::detail

namespace kiln::nn {

/// A tensor with its dotted name in a module, such as "head.weight".
struct NamedTensor {
  std::string name;
  Tensor tensor;
};

/// A part of a model: it holds parameters, buffers and other modules by name, and defines `operator()` as it likes.
///
///     struct Net : nn::Module {
///       nn::Linear& head = add_module("head", nn::Linear(64, 10));
///       Tensor& scale = add_parameter("scale", ones({10}));
///       Tensor operator()(const Tensor& x) { return head(x) * scale; }
///     };
///
/// A module is move-only. What it holds lives on the heap, so the references that `add_*` return outlast a move.
class Module {
 public:
  Module() = default;
  virtual ~Module() = default;
  Module(Module&&) noexcept = default;
  /// Takes all that `other` holds, and keeps its own place in a parent.
  Module& operator=(Module&& other) noexcept;

  /// Takes `module` as a child. A name is not empty, has no dot, and is used once in a module.
  template <class M>
  M& add_module(std::string name, M module) {
    static_assert(std::is_base_of_v<Module, M>, "add_module takes a module");
    return static_cast<M&>(adopt(std::move(name), std::make_unique<M>(std::move(module))));
  }
  /// Registers a floating leaf, and makes it require a gradient. An undefined tensor keeps the place and is not
  /// listed. Assigning to the reference replaces the parameter: `head.weight = embedding.weight` ties two. The new one
  /// is trained unless the old one was frozen, and an optimizer that holds only the old one refuses to step.
  Tensor& add_parameter(std::string name, Tensor value);
  /// Registers a tensor that is moved and saved with the parameters, but not trained.
  Tensor& add_buffer(std::string name, Tensor value);

  /// This module's parameters, then each child's, in the order of registration. A tied one is listed once.
  TensorList parameters() const;
  /// The same, each with the first of its names.
  std::vector<NamedTensor> named_parameters() const;
  /// The buffers, likewise.
  TensorList buffers() const;
  std::vector<NamedTensor> named_buffers() const;
  /// The number of elements in `parameters()`.
  int64_t parameter_count() const;

  /// Parameters and buffers under all their names. The tensors are detached, and share the module's elements.
  StateDict state_dict() const;
  /// Copies `state` in, from any dtype and device. If entries are missing, unexpected or misshapen, the error lists
  /// them, and nothing changes.
  void load_state_dict(const StateDict& state);

  /// Moves parameters, their gradients and buffers. Each stays the same tensor, so optimizers and ties keep working.
  void to(Device device);
  /// Converts the floating ones to a floating dtype, likewise.
  void to(DType dtype);
  /// Lays those of rank 4 out channels-last, likewise. Convolutions of channels-last images then copy no weights.
  void to_channels_last();

  /// Puts this module and all below it in training mode, in which they start, or takes them out of it.
  void train(bool training = true);
  void eval() { train(false); }
  /// Whether this module is in training mode.
  bool is_training() const;

  /// Drops the parameters' gradients.
  void zero_grad();
  /// Unfreezes or freezes all parameters.
  void requires_grad_(bool value = true);

  /// The dotted name from the root module, by which errors name this one. The root's is empty.
  const std::string& path() const { return path_; }

  /// The options that `<<` prints after this module's type, such as "64, 10, bias=false".
  virtual std::string extra_repr() const { return {}; }

 protected:
  /// For a container: destroys the child `old`, and gives its name and place to `module`.
  template <class M>
  M& replace_module(const Module& old, M module) {
    return static_cast<M&>(exchange(old, std::make_unique<M>(std::move(module))));
  }

 private:
  friend struct detail::ModuleSlots;
  friend struct detail::ModuleCopying;
  friend class detail::ModuleSummary;

  struct Child {
    std::string name;
    std::unique_ptr<Module> module;
  };
  using Slots = std::list<NamedTensor>;

  Module& adopt(std::string name, std::unique_ptr<Module> module);
  Module& exchange(const Module& old, std::unique_ptr<Module> module);
  void check_name(const char* function, const std::string& name) const;
  void name_children();
  void collect(Slots Module::*slots, const std::string& prefix, std::vector<NamedTensor>& found) const;
  std::vector<NamedTensor> named_state() const;

  std::vector<std::shared_ptr<detail::ParameterSlot>> parameter_slots_;
  Slots parameters_;
  Slots buffers_;
  std::vector<Child> children_;
  std::string path_;
  std::shared_ptr<bool> training_ = std::make_shared<bool>(true);  // shared with fixed steps; null once moved from
};

/// Prints a summary: the tree of modules with their types, options and numbers of parameters, then the totals.
/// Frozen and tied parameters are marked, and a tied one counts where it comes first.
std::ostream& operator<<(std::ostream& out, const Module& module);

}  // namespace kiln::nn
