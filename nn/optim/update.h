#pragma once

#include "kiln/detail/kernel_tools.h"
#include "optim/gradient_ops.h"
#include "optim/many_tensors.h"
#include "optim/rules.h"

/// The ops that apply a rule to many parameters at once. Their inputs are the learning rate, and then for each
/// parameter: itself, its gradient, its step count and its moments. They write in place and have no output.
///
/// The inputs after those are optional. The first is a bool: if it is true they do nothing. The rest are for `compile`:
/// the gradients' norm, by which they first clip those, and for each f32 parameter a 16-bit copy of it to write.
namespace kiln::optim::rules {

/// Runs the rule's op.
void apply(const Sgd& rule, TensorList inputs);
void apply(const SgdMomentum& rule, TensorList inputs);
void apply(const Adam& rule, TensorList inputs);

/// An op's attributes.
template <class Rule>
struct Settings {
  Rule rule;
  size_t count;  // of parameters
  double max_norm = 0;
};

/// Where each parameter's tensors lie among a call's inputs.
template <class Rule>
struct Places {
  static constexpr size_t lr = 0;
  static constexpr size_t each = 3 + Rule::moments;

  static size_t count(const Call& call) { return call.attrs<Settings<Rule>>().count; }
  static size_t parameter(size_t i) { return 1 + i * each; }
  static size_t gradient(size_t i) { return parameter(i) + 1; }
  static size_t steps(size_t i) { return parameter(i) + 2; }
  static size_t moment(size_t i, int which) { return parameter(i) + 3 + which; }
  static size_t skip(const Call& call) { return parameter(count(call)); }
  static size_t norm(const Call& call) { return skip(call) + 1; }
  static size_t copy(const Call& call, size_t i) { return skip(call) + 2 + i; }
};

/// Whether each parameter lies in memory without gaps, and its gradient, moments and copy in the same order.
template <class Rule>
bool are_walked_together(const Call& call) {
  using At = Places<Rule>;
  for (size_t i = 0; i < At::count(call); ++i) {
    const Tensor& parameter = call.input(At::parameter(i));
    if (!is_dense(parameter) || !lie_alike(parameter, call.input(At::gradient(i)))) return false;
    if (call.has_input(At::copy(call, i)) && !lie_alike(parameter, call.input(At::copy(call, i)))) return false;
    for (int m = 0; m < Rule::moments; ++m) {
      if (!lie_alike(parameter, call.input(At::moment(i, m)))) return false;
    }
  }
  return true;
}

/// The length of an array of a rule's moments, which C++ does not allow to be 0.
template <class Rule>
inline constexpr int moment_slots = Rule::moments > 0 ? Rule::moments : 1;

/// One parameter as a kernel sees it: its elements are `T`, and those of its moments `S`.
template <class Rule, class T, class S>
struct Target {
  T* parameter;
  T* gradient;
  int64_t* steps;
  S* moments[moment_slots<Rule>];
  void* copy;  // or null
  int64_t size;

  static Target of(const Call& call, size_t i) {
    using At = Places<Rule>;
    const Tensor& values = call.input(At::parameter(i));
    Target target{values.data<T>(),
                  call.input(At::gradient(i)).template data<T>(),
                  call.input(At::steps(i)).template data<int64_t>(),
                  {},
                  call.has_input(At::copy(call, i)) ? call.input(At::copy(call, i)).raw_data() : nullptr,
                  values.numel()};
    for (int m = 0; m < Rule::moments; ++m) target.moments[m] = call.input(At::moment(i, m)).template data<S>();
    return target;
  }
};

/// What a kernel does besides the rule, alike for all parameters.
struct Extras {
  const bool* skip = nullptr;
  gradients::ClipNorm::Bound clip = {};  // the norm's address is null where there is no clipping
  DType copy_dtype = DType::bf16;

  template <class Rule>
  static Extras of(const Call& call) {
    using At = Places<Rule>;
    Extras extras{call.in<bool>(At::skip(call))};
    if (call.has_input(At::norm(call)))
      extras.clip = {call.attrs<Settings<Rule>>().max_norm, gradients::Number::of(call.input(At::norm(call)))};
    for (size_t i = 0; i < At::count(call); ++i) {
      if (call.has_input(At::copy(call, i))) extras.copy_dtype = call.input(At::copy(call, i)).dtype();
    }
    return extras;
  }

  KILN_HOST_DEVICE bool is_skipped() const { return skip != nullptr && *skip; }
  template <class C>
  KILN_HOST_DEVICE gradients::Multiply<C> start_clip() const {
    return clip.norm.address != nullptr ? clip.start<C>() : gradients::Multiply<C>{1, true};
  }
};

/// Calls `body.operator()<T, S>()` with the element types of the parameters and of the moments. The learning rate is
/// an `S` too: the parameters' type, or the one in which they are computed.
template <class Rule, class Body>
void with_element_types(const Call& call, const Body& body) {
  with_floating(call.input(Places<Rule>::parameter(0)).dtype(), [&]<class T>() {
    if (call.input(Places<Rule>::lr).dtype() == dtype_of<T>) return body.template operator()<T, T>();
    body.template operator()<T, Compute<T>>();
  });
}

}  // namespace kiln::optim::rules
