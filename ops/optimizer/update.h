#pragma once

#include "kiln/detail/gradient_ops.h"
#include "kiln/detail/update_rules.h"
#include "optimizer/many_tensors.h"

/// The ops that apply a rule to many parameters at once. Their inputs are the learning rate, and then for each
/// parameter: itself, its gradient, its step count and its moments. They write in place and have no output.
///
/// A 16-bit parameter whose learning rate and moments are f32 has one more input after its moments, its master copy:
/// the same weights in f32, in which steps that are too small for 16 bits add up.
///
/// The inputs after those are optional. The first is a bool: if it is true they do nothing. The rest are for `compile`:
/// the gradients' norm, by which they first clip those, and for each f32 parameter a 16-bit copy of it to write.
namespace kiln::optim::rules {

/// An op's attributes.
template <class Rule>
struct Settings {
  Rule rule;
  size_t count;  // of parameters
  double max_norm = 0;
};

/// Where each parameter's tensors lie among a call's inputs. Its moments and its master copy are its "arrays".
template <class Rule>
struct Places {
  static constexpr size_t lr = 0;

  int arrays;
  size_t count;  // of parameters

  explicit Places(const Call& call)
      : arrays(arrays_for(call.input(lr), call.input(1))), count(call.attrs<Settings<Rule>>().count) {}

  static int arrays_for(const Tensor& rate, const Tensor& weights) {
    return Rule::moments + (rate.dtype() != weights.dtype() ? 1 : 0);
  }

  size_t parameter(size_t i) const { return 1 + i * (3 + arrays); }
  size_t gradient(size_t i) const { return parameter(i) + 1; }
  size_t steps(size_t i) const { return parameter(i) + 2; }
  size_t array(size_t i, int which) const { return parameter(i) + 3 + which; }
  size_t skip() const { return parameter(count); }
  size_t norm() const { return skip() + 1; }
  size_t copy(size_t i) const { return skip() + 2 + i; }
};

/// Whether each parameter lies in memory without gaps, and its gradient, arrays and copy in the same order.
template <class Rule>
bool are_walked_together(const Call& call) {
  const Places<Rule> at(call);
  for (size_t i = 0; i < at.count; ++i) {
    const Tensor& parameter = call.input(at.parameter(i));
    if (!is_dense(parameter) || !lie_alike(parameter, call.input(at.gradient(i)))) return false;
    if (call.has_input(at.copy(i)) && !lie_alike(parameter, call.input(at.copy(i)))) return false;
    for (int m = 0; m < at.arrays; ++m) {
      if (!lie_alike(parameter, call.input(at.array(i, m)))) return false;
    }
  }
  return true;
}

/// One parameter as a kernel sees it: its elements are `T`, and those of its arrays `S`.
template <class Rule, class T, class S>
struct Target {
  static constexpr bool has_master = !std::is_same_v<T, S>;
  static constexpr int array_count = Rule::moments + (has_master ? 1 : 0);
  static constexpr int slots = array_count > 0 ? array_count : 1;  // C++ has no array of length 0

  T* parameter;
  T* gradient;
  int64_t* steps;
  S* arrays[slots];
  void* copy;  // or null
  int64_t size;

  static Target of(const Call& call, const Places<Rule>& at, size_t i) {
    const Tensor& values = call.input(at.parameter(i));
    Target target{values.data<T>(),
                  call.input(at.gradient(i)).template data<T>(),
                  call.input(at.steps(i)).template data<int64_t>(),
                  {},
                  call.has_input(at.copy(i)) ? call.input(at.copy(i)).raw_data() : nullptr,
                  values.numel()};
    for (int m = 0; m < array_count; ++m) target.arrays[m] = call.input(at.array(i, m)).template data<S>();
    return target;
  }

  /// Gives the new value of one weight, and updates `state`, which holds its element of each array. A master copy that
  /// does not round to the weight is new, or the weight was written since, and so starts again from the weight. It
  /// takes no `T`, since g++ does not vectorise a loop that copies a struct.
  template <class Step, class C>
  KILN_HOST_DEVICE static C stepped(const Step& step, C weight, C slope, C* state) {
    if constexpr (has_master) {
      const C master = state[Rule::moments], rounded = convert<C>(convert<T>(master));
      weight = detail::bit_cast<uint32_t>(rounded) == detail::bit_cast<uint32_t>(weight) ? master : weight;
    }
    step(weight, slope, state);
    if constexpr (has_master) state[Rule::moments] = weight;
    return weight;
  }
};

/// What a kernel does besides the rule, alike for all parameters.
struct Extras {
  const bool* skip = nullptr;
  gradients::ClipNorm::Bound clip = {};  // the norm's address is null where there is no clipping
  DType copy_dtype = DType::bf16;

  template <class Rule>
  static Extras of(const Call& call) {
    const Places<Rule> at(call);
    Extras extras{call.in<bool>(at.skip())};
    if (call.has_input(at.norm()))
      extras.clip = {call.attrs<Settings<Rule>>().max_norm, gradients::Number::of(call.input(at.norm()))};
    for (size_t i = 0; i < at.count; ++i) {
      if (call.has_input(at.copy(i))) extras.copy_dtype = call.input(at.copy(i)).dtype();
    }
    return extras;
  }

  KILN_HOST_DEVICE bool is_skipped() const { return skip != nullptr && *skip; }
  template <class C>
  KILN_HOST_DEVICE gradients::Multiply<C> start_clip() const {
    return clip.norm.address != nullptr ? clip.start<C>() : gradients::Multiply<C>{1, true};
  }
};

/// Calls `body.operator()<T, S>()` with the element types of the parameters and of their arrays. The learning rate is
/// an `S` too: the parameters' type, or the one in which they are computed.
template <class Rule, class Body>
void with_element_types(const Call& call, const Body& body) {
  with_floating(call.input(Places<Rule>(call).parameter(0)).dtype(), [&]<class T>() {
    if (call.input(Places<Rule>::lr).dtype() == dtype_of<T>) return body.template operator()<T, T>();
    body.template operator()<T, Compute<T>>();
  });
}

}  // namespace kiln::optim::rules
