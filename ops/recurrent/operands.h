#pragma once

#include "kiln/detail/recurrent.h"
#include "kiln/kernel/call.h"
#include "kiln/kernel/layout.h"
#include "recurrent/arguments.h"

// How the kernels read a call of either op.
namespace kiln::recurrent {

using Attributes = detail::RecurrentAttrs;

/// The places of the operands, in the order of kiln/detail/recurrent.h.
struct Slot {
  static constexpr size_t gates = 0, weight = 1, bias = 2, is_within = 3, h = 4, c = 5;
  static constexpr size_t outputs = 0, sums = 1, h_before = 2, last_h = 3, c_before = 4, last_c = 5;
};
struct GradSlot {
  static constexpr size_t sums = 0, memory_before = 2, doutputs = 4, dlast_h = 5, dlast_c = 6;
  static constexpr size_t dgates = 0, dh = 1, dc = 2, dproducts = 2;
};

struct Problem {
  bool is_grad;
  DType dtype, state_dtype;
  int64_t gates, hidden, batch, steps;
  bool is_weight_aligned = true;  // to 16 bytes

  bool is_lstm() const { return gates == 4; }
  bool has_countable_places() const { return steps > 0 && steps * batch <= INT32_MAX; }
};

inline Problem problem_of(bool is_grad, const Tensor& first_input, const Tensor& weight, const Tensor& state,
                          bool batch_first) {
  return {.is_grad = is_grad,
          .dtype = weight.dtype(),
          .state_dtype = state.dtype(),
          .gates = weight.size(0) / weight.size(1),
          .hidden = weight.size(1),
          .batch = first_input.size(batch_first ? 0 : 1),
          .steps = first_input.size(batch_first ? 1 : 0),
          .is_weight_aligned = is_aligned(weight, 16)};
}

inline Problem problem_of(const Call& call, bool is_grad) {
  return problem_of(is_grad, call.input(0), call.input(Slot::weight),
                    call.input(is_grad ? GradSlot::doutputs : Slot::h), call.attrs<Attributes>().batch_first);
}

template <class T, class S>
Arguments<T, S> arguments_of(const Call& call, const Problem& problem) {
  const auto point = []<class Element>(Element*& pointer, const TensorList& list, size_t slot) {
    const bool exists = slot < list.size() && list[slot].defined() && list[slot].numel() > 0;
    pointer = exists ? static_cast<Element*>(list[slot].raw_data()) : nullptr;
  };
  const TensorList &in = call.inputs(), &out = call.outputs();
  Arguments<T, S> a{};
  point(a.weight, in, Slot::weight);
  point(a.is_within, in, Slot::is_within);
  if (problem.is_grad) {
    point(a.sums, in, GradSlot::sums);
    point(a.outputs, in, GradSlot::doutputs);
    point(a.last_h, in, GradSlot::dlast_h);
    point(a.last_c, in, GradSlot::dlast_c);
    point(a.gates, out, GradSlot::dgates);
    point(a.first_h, out, GradSlot::dh);
    if (problem.is_lstm()) {
      point(a.c_before, in, GradSlot::memory_before);
      point(a.first_c, out, GradSlot::dc);
    } else {
      point(a.h_before, in, GradSlot::memory_before);
      point(a.products, out, GradSlot::dproducts);
    }
  } else {
    point(a.gates, in, Slot::gates);
    point(a.bias, in, Slot::bias);
    point(a.first_h, in, Slot::h);
    point(a.first_c, in, Slot::c);
    point(a.outputs, out, Slot::outputs);
    point(a.sums, out, Slot::sums);
    point(a.h_before, out, Slot::h_before);
    point(a.c_before, out, Slot::c_before);
    point(a.last_h, out, Slot::last_h);
    point(a.last_c, out, Slot::last_c);
  }

  const auto& attributes = call.attrs<Attributes>();
  a.steps = problem.steps;
  a.batch = problem.batch;
  a.step_stride = attributes.batch_first ? 1 : problem.batch;
  a.row_stride = attributes.batch_first ? problem.steps : 1;
  if (attributes.from_end != problem.is_grad) {
    a.first_place = (problem.steps - 1) * a.step_stride;
    a.step_stride = -a.step_stride;
  }
  return a;
}

/// Whether each device's kernels are faster than the steps in other ops.
bool suits_cpu(const Problem& problem);
bool suits_gpu(const Problem& problem, Device device);

}  // namespace kiln::recurrent
