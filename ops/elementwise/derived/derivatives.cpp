// The gradient of an operand is an elementwise op too, made when it is first needed. Its functor is the derivative
// times the upstream gradient, and its own rule is derived from that, so there is every order.
#include <array>
#include <map>
#include <memory>
#include <mutex>

#include "elementwise/derived/program.h"
#include "elementwise/functor_kernels.h"
#include "elementwise/widened.h"
#include "kiln/detail/derived_gradient.h"
#include "kiln/ops/arithmetic.h"

namespace kiln::detail {
namespace {

class FunctorGradients {
 public:
  FunctorGradients(std::string name, derived::Expression function)
      : name_(std::move(name)), function_(std::move(function)) {}

  static void add_rule(OpRecord& record, derived::Expression function) {
    const size_t arity = function.operands.size();
    record.keeps.clear();
    for (size_t i = 0; i < arity; ++i) record.keeps.push_back(keep_input(static_cast<int>(i)));
    const auto gradients = std::make_shared<FunctorGradients>(record.name, std::move(function));
    record.backward = [gradients, arity](const Backward& b) {
      TensorList inputs(arity), results(arity);
      for (size_t i = 0; i < arity; ++i) inputs[i] = b.input(i);
      for (size_t i = 0; i < arity; ++i) {
        if (b.needs(i)) results[i] = gradients->of(i, inputs, b.raw_attrs(), b.grad());
      }
      return results;
    };
  }

  Tensor of(size_t operand, TensorList inputs, const Attrs& attrs, const Tensor& upstream) {
    if (takes_gradient()) {
      inputs.push_back(upstream);
      return op_for(operand)(std::move(inputs), attrs);
    }
    for (Tensor& input : inputs) input = widened(input);
    return op_for(operand)(std::move(inputs), attrs) * upstream;
  }

 private:
  /// Whether a functor has room for one more operand.
  bool takes_gradient() const { return function_.operands.size() < max_operands; }

  const Op& op_for(size_t operand) {
    const std::lock_guard lock(mutex_);
    if (ops_[operand] == nullptr) {
      derived::Expression slope = derived::differentiate(function_, static_cast<int>(operand), takes_gradient());
      const DefinedFunctor functor = derived::as_functor(slope);
      OpRecord record{.name = concat(name_, "_d", function_.operands[operand])};
      add_rule(record, std::move(slope));
      ops_[operand] = &define_unlisted(elementwise_record(std::move(record), functor), functor);
    }
    return *ops_[operand];
  }

  std::string name_;
  derived::Expression function_;
  std::mutex mutex_;
  std::array<const Op*, max_operands> ops_ = {};
};

}  // namespace

void derive_rule(OpRecord& record, const FunctorText& functor) {
  FunctorGradients::add_rule(record, derived::read_functor(functor.source));
}

Tensor derived_gradient(const Op& op, size_t operand, const Sample& call, const Tensor& upstream) {
  static auto* const mutex = new std::mutex;
  static auto* const of_op = new std::map<const Op*, FunctorGradients>;  // their ops live for ever, so make each once
  derived::Expression function = derived::read_functor(functor_of(op)->source);
  std::unique_lock lock(*mutex);
  FunctorGradients& gradients = of_op->try_emplace(&op, op.name(), std::move(function)).first->second;
  lock.unlock();
  return gradients.of(operand, call.inputs, call.attrs, upstream);
}

}  // namespace kiln::detail
