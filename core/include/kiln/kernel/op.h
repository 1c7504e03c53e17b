#pragma once

#include <functional>
#include <initializer_list>
#include <list>
#include <string>
#include <string_view>
#include <vector>

#include "kiln/kernel/call.h"

namespace kiln {

class Backward;
namespace detail {
struct OpAccess;

/// An input in braces, where `{}` is one that is left out.
struct TensorRef {
  TensorRef() = default;
  TensorRef(const Tensor& given) : tensor(&given) {}

  const Tensor* tensor = nullptr;
};
}  // namespace detail

/// One way to run an op on one type of device.
struct Kernel {
  std::string name;
  DeviceType device = DeviceType::cpu;
  /// Of the kernels that accept a call, the one with the highest priority runs; in a tie, the first by name.
  int priority = 0;
  /// Whether it follows any strides, of inputs and outputs. If not, it is given contiguous ones, copied if need be.
  bool strided = false;
  /// Whether it can run this call, judged by shapes, strides, alignment, dtypes and attributes. Empty: always.
  std::function<bool(const Call&)> accepts = {};
  /// Whether it should, unless it is forced: a kernel declines here what a lower one does faster. Empty: always.
  std::function<bool(const Call&)> suits = {};
  /// Bytes of temporary memory. It is asked before any graph capture, so it may also set up library plans.
  std::function<size_t(const Call&)> scratch = {};
  /// Does the work. It calls no op and makes no tensor; on a GPU it only queues work on the call's stream, so that
  /// a graph can capture it. It is not called when everything that it would write is empty.
  std::function<void(const Call&)> run = {};
  /// Whether a compiled step may run it on a GPU beside calls that it does not depend on. That is safe if it touches
  /// nothing but its call's tensors, scratch and tickets. Kernels that do not say so run in the order of their calls.
  bool may_overlap = false;
  /// Whether it mostly waits for other devices, and so had best keep out of the way of kernels that compute.
  bool is_remote = false;
  /// Whether it does just what its op's functor does, or the built-in op's definition, so that a compiled step may fuse
  /// the call with its neighbours and run generated code in its place, or run it once for equal calls.
  bool may_fuse = false;
  /// Of a built-in product or convolution: whether a compiled step may give it an epilogue, which is the elementwise
  /// work on its result, done before that is stored.
  bool has_epilogue = false;
  /// Of a convolution: whether adding the bias costs it a further pass over the output. A compiled step then makes an
  /// `add` of it, which fuses with what follows.
  bool adds_bias_apart = false;
};

/// A tensor of the forward call that the backward rule reads, from `keep_input` or `keep_output`.
struct Keep {
  /// As `for_gradient_of`: it is kept whichever input needs a gradient.
  static constexpr int any_input = -1;

  bool is_output;
  int index;
  int for_gradient_of;
};

/// Keeps input `index`; with `for_gradient_of`, only where that input needs a gradient.
constexpr Keep keep_input(int index, int for_gradient_of = Keep::any_input) { return {false, index, for_gradient_of}; }
/// Keeps output `index`, likewise.
constexpr Keep keep_output(int index = 0, int for_gradient_of = Keep::any_input) {
  return {true, index, for_gradient_of};
}

/// Small arguments for checking an op: on the CPU, floating tensors in f64 and away from kinks. Checks convert them
/// to each floating dtype and move them to each device.
struct Sample {
  TensorList inputs;
  Attrs attrs = {};
};

/// The least that a call must move through memory, and the arithmetic that it must do.
struct Cost {
  double bytes = 0;
  double operations = 0;
};

/// Everything that kiln knows about an op.
struct OpRecord {
  std::string name;
  /// Validates the inputs and declares the outputs. It sees shapes, strides and dtypes, and never values.
  std::function<void(Call&)> infer = {};
  std::vector<Kernel> kernels = {};
  /// What `backward` reads. Nothing else is kept alive.
  std::vector<Keep> keeps = {};
  /// Gives a gradient for each input, in that input's shape; an undefined one stands for zero, and the list may end
  /// after the last input that needs one. Written in ops, it can be differentiated again. Without a rule, a backward
  /// pass that reaches the op is an error.
  std::function<TensorList(const Backward&)> backward = {};
  /// Floating inputs that have no gradient, such as class weights. Asking for one is an error.
  std::vector<int> constant_inputs = {};
  /// Whether each output element depends only on the inputs' elements at its place, so that it may overwrite one.
  bool elementwise = false;
  /// The calls that checks try.
  std::function<std::vector<Sample>()> samples = {};
  /// The same maths in other ops, which checks run in f64 and hold every kernel to. Empty: the op's own CPU kernel in
  /// f64 is the reference.
  std::function<TensorList(const TensorList& inputs, const Attrs& attrs)> reference = {};
  /// Empty: every input is read once, every output written once, with one operation for each output element.
  std::function<Cost(const Call&)> cost = {};
  /// Of an op that makes views: whether `backward` only carries each element's gradient back to its place, and no two
  /// elements share one, except along a stride of 0. The tape can then record writes to a view or to its input.
  bool is_plain_view = false;
  /// Floating outputs that have no gradient, such as a state that is saved for `backward`. The tape takes them for
  /// constants.
  std::vector<int> constant_outputs = {};
  /// What the reports of checks call the operands, in place of "input 0" and "output 0".
  std::vector<std::string> input_names = {};
  std::vector<std::string> output_names = {};
  /// Whether checks must take the samples as they are, and derive no harder ones. Set it where the inputs' values must
  /// fit each other, as a saved statistic must fit its input.
  bool has_fixed_samples = false;
};

/// A registered op. Calling it takes the one path: infer, allocate, choose a kernel, launch, record on the tape.
class Op {
 public:
  /// A copy would miss the kernels that are added later: hold a `const Op&`.
  Op(const Op&) = delete;
  Op& operator=(const Op&) = delete;

  /// The name and the record that it was defined with.
  const std::string& name() const { return record_.name; }
  const OpRecord& record() const { return record_; }
  /// The record's kernels and those added since, in the order in which they are tried.
  const std::list<Kernel>& kernels() const { return kernels_; }

  /// Runs an op that has one output. An undefined tensor stands for an optional input that is left out.
  Tensor operator()(TensorList inputs, const Attrs& attrs = {}) const;
  /// Runs an op with any number of outputs.
  TensorList call(TensorList inputs, const Attrs& attrs = {}) const;
  /// The same for inputs in braces, which need no memory from the heap.
  Tensor operator()(std::initializer_list<detail::TensorRef> inputs, const Attrs& attrs = {}) const;
  TensorList call(std::initializer_list<detail::TensorRef> inputs, const Attrs& attrs = {}) const;
  /// Writes the one output into `out`, any view of the right shape, dtype and device. The tape records nothing.
  void into(const Tensor& out, TensorList inputs, const Attrs& attrs = {}) const;
  /// What a call would cost, without running it.
  Cost cost(TensorList inputs, const Attrs& attrs = {}) const;

 private:
  friend struct detail::OpAccess;
  Op() = default;

  OpRecord record_;
  std::list<Kernel> kernels_;
};

/// Registers an op for the life of the process; an error if its name is taken. Register before other threads use it.
const Op& define_op(OpRecord record);

/// Adds a kernel to the op of this name, which may be defined later, as in another file's static initialiser.
/// If it is still not defined when any op next runs, that call is an error.
const Kernel& add_kernel(std::string_view op, Kernel kernel);

/// The op of this name; an error if there is none.
const Op& find_op(std::string_view name);

/// Every op, by name.
std::vector<const Op*> all_ops();

}  // namespace kiln
