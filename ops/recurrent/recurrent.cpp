// The two ops, and the gradient in other ops.
#include <algorithm>

#include "elementwise/widened.h"
#include "kiln/autocast.h"
#include "kiln/kernel.h"
#include "recurrent/cell.h"
#include "recurrent/operands.h"

namespace kiln {
namespace recurrent {
namespace {

/// The first two sizes of `x`, and then `size`.
Shape for_each_step(const Tensor& x, int64_t size) { return {x.size(0), x.size(1), size}; }

void check_if_given(const Call& call, size_t slot, const char* name, DType dtype, const Shape& shape) {
  if (!call.has_input(slot)) return;
  const Tensor& x = call.input(slot);
  require(x.dtype() == dtype && x.shape() == shape, name, " is ", x.dtype(), ' ', x.shape(), " but must be ", dtype,
          ' ', shape);
}

/// Checks what both ops have.
Problem checked_problem(const Call& call, bool is_grad) {
  const Tensor &first = call.input(0), &weight = call.input(Slot::weight);
  require(is_floating(weight.dtype()) && weight.rank() == 2 && weight.size(1) > 0 &&
              (weight.size(0) == 3 * weight.size(1) || weight.size(0) == 4 * weight.size(1)),
          "the weight is ", weight.dtype(), ' ', weight.shape(),
          " but must be floating, and [3 or 4 * hidden, hidden]");
  require(first.rank() == 3, "the first input is ", first.shape(), " but must have steps, a batch and features");
  const Problem p = problem_of(call, is_grad);
  require(p.has_countable_places(), "needs at least one step, and under 2^31 in all rows, but got ", first.shape());
  require(p.state_dtype == p.dtype || p.state_dtype == compute_dtype(p.dtype), "the state is ", p.state_dtype,
          " but the weight is ", p.dtype);
  check_if_given(call, 0, "the first input", p.dtype, for_each_step(first, (is_grad ? sum_count : p.gates) * p.hidden));
  check_if_given(call, Slot::is_within, "is_within", DType::boolean, first.shape().slice(0, 2));
  return p;
}

void infer_steps(Call& call) {
  const Problem p = checked_problem(call, false);
  require(call.has_input(Slot::c) == p.is_lstm() && !(p.is_lstm() && call.has_input(Slot::bias)),
          "an LSTM takes a c and no bias, and a GRU takes no c");
  const Shape state{p.batch, p.hidden};
  check_if_given(call, Slot::bias, "the bias", p.dtype, {p.gates * p.hidden});
  check_if_given(call, Slot::h, "h", p.state_dtype, state);
  check_if_given(call, Slot::c, "c", p.state_dtype, state);
  const Tensor& gates = call.input(Slot::gates);
  const int64_t saved = call.attrs<Attributes>().saves ? p.hidden : 0;
  call.add_output(for_each_step(gates, p.hidden), p.state_dtype);
  call.add_output(for_each_step(gates, sum_count * saved), p.dtype);
  call.add_output(for_each_step(gates, saved), p.dtype);
  call.add_output(state, p.state_dtype);
  if (!p.is_lstm()) return;
  call.add_output(for_each_step(gates, saved), p.state_dtype);
  call.add_output(state, p.state_dtype);
}

void infer_steps_grad(Call& call) {
  const Problem p = checked_problem(call, true);
  require(call.has_input(GradSlot::memory_before), "needs the memory before each step");
  const Shape state{p.batch, p.hidden}, states = for_each_step(call.input(0), p.hidden);
  check_if_given(call, GradSlot::memory_before, "memory_before", p.is_lstm() ? p.state_dtype : p.dtype, states);
  check_if_given(call, GradSlot::doutputs, "doutputs", p.state_dtype, states);
  check_if_given(call, GradSlot::dlast_h, "dlast_h", p.state_dtype, state);
  check_if_given(call, GradSlot::dlast_c, "dlast_c", p.state_dtype, state);
  const Shape gates = for_each_step(call.input(0), p.gates * p.hidden);
  call.add_output(gates, p.dtype);
  call.add_output(state, p.state_dtype);
  call.add_output(p.is_lstm() ? state : gates, p.is_lstm() ? p.state_dtype : p.dtype);
}

Cost cost_of_steps(const Call& call) {
  const Tensor& first = call.input(0);
  Cost cost{.operations = 2 * static_cast<double>(first.size(0) * first.size(1) * call.input(Slot::weight).numel())};
  for (const TensorList* list : {&call.inputs(), &call.outputs()}) {
    for (const Tensor& x : *list) cost.bytes += x.defined() ? static_cast<double>(x.nbytes()) : 0;
  }
  return cost;
}

/// An LSTM, and then a GRU with the batch first, from the end and with a mask.
std::vector<Sample> samples_of(bool is_grad) {
  const auto normal = [](const Shape& shape) { return randn(shape, {DType::f64}); };
  const Tensor mask = rand({2, 3}) > 0.3;
  const Attributes reversed{.batch_first = true, .from_end = true};
  if (is_grad) {
    return {
        {{normal({3, 2, 8}), normal({8, 2}), normal({3, 2, 2}), {}, normal({3, 2, 2}), {}, normal({2, 2})},
         Attributes{}},
        {{normal({2, 3, 4}), normal({3, 1}), normal({2, 3, 1}), mask, normal({2, 3, 1}), normal({2, 1})}, reversed}};
  }
  return {{{normal({3, 2, 8}), normal({8, 2}), {}, {}, normal({2, 2}), normal({2, 2})}, Attributes{}},
          {{normal({2, 3, 3}), normal({3, 1}), normal({3}), mask, normal({2, 1})}, reversed}};
}

const Op& steps_grad_op = define_op({
    .name = "recurrent_steps_grad",
    .infer = infer_steps_grad,
    .samples = [] { return samples_of(true); },
    .cost = cost_of_steps,
    .has_fixed_samples = true,  // each other size would compile another kernel
});

/// What `recurrent_steps_grad` gives, but in other ops, and with any gradients of the saved outputs.
TensorList composed_steps_grad(const Backward& b, bool is_lstm) {
  const Autocast keep_wide(std::nullopt);
  const auto& attributes = b.attrs<Attributes>();
  const int time = attributes.batch_first ? 1 : 0;
  const auto by_step = [&](const Tensor& x) { return x.defined() ? unbind(widened(x), time) : TensorList(); };
  const auto grads_by_step = [&](size_t slot) { return b.has_grad(slot) ? by_step(b.grad(slot)) : TensorList(); };
  const TensorList sums = by_step(b.output(Slot::sums)), is_within = by_step(b.input(Slot::is_within));
  const TensorList memories = by_step(b.output(is_lstm ? Slot::c_before : Slot::h_before));
  const TensorList doutputs = grads_by_step(Slot::outputs), dsaved = grads_by_step(Slot::sums);
  const TensorList dh_before = grads_by_step(Slot::h_before);
  const TensorList dc_before = is_lstm ? grads_by_step(Slot::c_before) : TensorList();
  const Tensor weight = widened(b.input(Slot::weight));

  State<Tensor> d{widened(b.grad(Slot::last_h)), is_lstm ? widened(b.grad(Slot::last_c)) : Tensor()};
  TensorList dgates(sums.size()), dproducts(sums.size());
  for (size_t i = 0; i < sums.size(); ++i) {
    const size_t step = attributes.from_end ? i : sums.size() - 1 - i;
    const auto plus = [&](const Tensor& x, const TensorList& more) { return more.empty() ? x : x + more[step]; };
    const auto if_within = [&](const Tensor& x, const Operand& other) {
      return is_within.empty() ? x : where(is_within[step].unsqueeze(1), x, other);
    };
    d.h = plus(d.h, doutputs);
    const TensorList part = chunk(sums[step], sum_count, 1);
    Tensor dsums[sum_count];
    const State<Tensor> before =
        step_back(is_lstm, slopes_of<Tensor>(is_lstm, {part[0], part[1], part[2], part[3]}, memories[step]), d, dsums);
    dgates[step] = dproducts[step] = plus(if_within(cat({dsums[0], dsums[1], dsums[2], dsums[3]}, 1), 0), dsaved);
    if (is_lstm) {
      d.c = plus(if_within(before.c, d.c), dc_before);
    } else {
      const TensorList dpart = chunk(dgates[step], sum_count, 1);
      dgates[step] = cat({dpart[0], dpart[1], dpart[2]}, 1);
      dproducts[step] = cat({dpart[0], dpart[1], dpart[3]}, 1);
    }
    d.h = plus(if_within(is_lstm ? zeros_like(d.h) : before.h, d.h) + matmul(dproducts[step], weight), dh_before);
  }
  const DType dtype = b.input_dtype(Slot::gates);
  return {stack(dgates, time).to(dtype), d.h, is_lstm ? d.c : stack(dproducts, time).to(dtype)};
}

TensorList steps_backward(const Backward& b) {
  require(b.attrs<Attributes>().saves, "the call saved nothing for its gradient");
  const bool is_lstm = b.has_input(Slot::c);
  const size_t memory = is_lstm ? Slot::c_before : Slot::h_before;
  const auto given = [&](size_t slot) { return b.has_grad(slot) ? b.grad(slot) : Tensor(); };
  // Only the composed maths differentiates again, and only that gives the saved outputs a gradient.
  const TensorList found =
      is_grad_enabled() || b.has_grad(Slot::sums) || b.has_grad(Slot::h_before) || b.has_grad(memory)
          ? composed_steps_grad(b, is_lstm)
          : steps_grad_op.call({b.output(Slot::sums), b.input(Slot::weight), b.output(memory), b.input(Slot::is_within),
                                b.grad(Slot::outputs), given(Slot::last_h), is_lstm ? given(Slot::last_c) : Tensor()},
                               b.raw_attrs());
  const Tensor dproducts = found[is_lstm ? GradSlot::dgates : GradSlot::dproducts].flatten(0, 1);
  TensorList grads = {
      found[GradSlot::dgates],
      b.needs(Slot::weight) ? matmul(dproducts.transpose(0, 1), b.output(Slot::h_before).flatten(0, 1)) : Tensor(),
      b.needs(Slot::bias) ? sum(dproducts, 0) : Tensor(), Tensor(), found[GradSlot::dh]};
  if (is_lstm) grads.push_back(found[GradSlot::dc]);
  return grads;
}

const Op& steps_op = define_op({
    .name = "recurrent_steps",
    .infer = infer_steps,
    .keeps = {keep_input(Slot::weight), keep_input(Slot::is_within), keep_output(Slot::sums),
              keep_output(Slot::h_before), keep_output(Slot::c_before)},
    .backward = steps_backward,
    .samples = [] { return samples_of(false); },
    .cost = cost_of_steps,
    .has_fixed_samples = true,
});

}  // namespace
}  // namespace recurrent

bool detail::suits_recurrent_steps(const Tensor& gates, const Tensor& weight, const TensorList& state,
                                   bool batch_first) {
  const DType state_dtype = state[0].dtype();
  const auto is_like_gates = [&](const Tensor& x) {
    const bool is_cast = autocast_dtype() == gates.dtype() && x.dtype() == DType::f32;
    return (x.dtype() == gates.dtype() || is_cast) && x.device() == gates.device();
  };
  if (!is_like_gates(weight) || !std::ranges::all_of(state, is_like_gates) || state.back().dtype() != state_dtype)
    return false;
  recurrent::Problem problem = recurrent::problem_of(false, gates, weight, state[0], batch_first);
  problem.dtype = gates.dtype();
  if (!problem.has_countable_places()) return false;
  return gates.device().is_cpu() ? recurrent::suits_cpu(problem) : recurrent::suits_gpu(problem, gates.device());
}

Tensor detail::recurrent_steps(const Tensor& gates, const Tensor& weight, const Tensor& bias, const Tensor& is_within,
                               RecurrentAttrs attrs, TensorList& state) {
  using recurrent::Slot;
  TensorList inputs = {gates, autocast_down(weight), autocast_down(bias), is_within};
  inputs.insert(inputs.end(), state.begin(), state.end());
  attrs.saves = is_grad_enabled() &&
                std::ranges::any_of(inputs, [](const Tensor& x) { return x.defined() && x.requires_grad(); });
  const TensorList results = recurrent::steps_op.call(std::move(inputs), attrs);
  state[0] = results[Slot::last_h];
  if (state.size() == 2) state[1] = results[Slot::last_c];
  return results[Slot::outputs];
}

}  // namespace kiln
