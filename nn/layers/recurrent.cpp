// A layer multiplies the inputs of all steps at once. One op then takes all the steps, where that is faster. Elsewhere,
// and in a cell, each step is one product with the last output, and elementwise ops, which `compile` fuses.
#include "kiln/nn/recurrent.h"

#include "kiln/detail/op_attrs.h"
#include "kiln/detail/recurrent.h"
#include "kiln/detail/trace.h"
#include "kiln/kernel/op.h"
#include "kiln/ops.h"
#include "layers/layer_tools.h"

namespace kiln::nn {
namespace {

using detail::RecurrentWeights;

/// The first values of weight_ih, weight_hh, bias_ih and bias_hh.
TensorList first_weights(const char* layer, bool is_lstm, int64_t input_size, int64_t hidden_size, bool has_bias) {
  require_in(layer, input_size > 0 && hidden_size > 0, "input_size and hidden_size must be positive, but are ",
             input_size, " and ", hidden_size);
  const int64_t rows = (is_lstm ? 4 : 3) * hidden_size;
  const Tensor ih = detail::initial_values({rows, input_size}, {rows, hidden_size});
  const Tensor hh = detail::initial_weight({rows, hidden_size});
  return {ih, hh, detail::initial_bias(rows, hh, has_bias), detail::initial_bias(rows, hh, has_bias)};
}

/// The input's part of the gates. An LSTM only ever adds its two biases, so both are in it.
Tensor input_gates(bool is_lstm, const Tensor& x, const RecurrentWeights& w) {
  if (!is_lstm || !w.bias_hh.defined()) return linear(x, w.ih, w.bias_ih);
  return linear(x, w.ih, w.bias_ih.defined() ? w.bias_ih + w.bias_hh : w.bias_hh);
}

/// The state is {h, c} for an LSTM, and {h} for a GRU.
TensorList next_state(const Tensor& gates, const TensorList& state, const RecurrentWeights& w) {
  const Tensor& h = state[0];
  if (state.size() == 2) {
    const TensorList gate = chunk(gates + linear(h, w.hh), 4, -1);  // input, forget, candidate, output
    const Tensor c = sigmoid(gate[1]) * state[1] + sigmoid(gate[0]) * tanh(gate[2]);
    return {sigmoid(gate[3]) * tanh(c), c};
  }
  const TensorList of_x = chunk(gates, 3, -1),
                   of_h = chunk(linear(h, w.hh, w.bias_hh), 3, -1);  // reset, update, candidate
  const Tensor candidate = tanh(of_x[2] + sigmoid(of_x[0] + of_h[0]) * of_h[2]);
  return {candidate + sigmoid(of_x[1] + of_h[1]) * (h - candidate)};
}

/// The given state, checked, with zeros for what is left out.
TensorList first_state(const char* layer, bool is_lstm, TensorList state, const Shape& shape, const Tensor& weight) {
  const size_t count = is_lstm ? 2 : 1;
  require_in(layer, state.empty() || state.size() == count, "the state must be ", count, " tensors but is ",
             state.size());
  state.resize(count);
  for (Tensor& part : state) {
    if (!part.defined()) part = zeros(shape, weight.options());
    require_in(layer, part.shape() == shape, "the state is ", part.shape(), " but must be ", shape);
  }
  return state;
}

/// Whether each step of each sequence lies within its length: [steps, batch, 1].
Tensor steps_within(const char* layer, const Tensor& lengths, int64_t steps, int64_t batch, Device device) {
  require_in(layer, lengths.shape() == Shape{batch} && (lengths.dtype() == DType::i64 || lengths.dtype() == DType::i32),
             "lengths is ", lengths.dtype(), ' ', lengths.shape(), " but must be i64 or i32 [", batch, ']');
  if (lengths.device().is_cpu() && detail::current_tracer() == nullptr) {
    for (const int64_t length : lengths.to_vector<int64_t>())
      require_in(layer, length >= 0 && length <= steps, "a length is ", length, " but the input has ", steps, " steps");
  }
  // Where the host cannot read them, taking them as indices checks them.
  const Tensor counts = arange(steps + 1, {DType::i64, device});
  return (counts.slice(0, 0, steps).unsqueeze(1) < index_select(counts, 0, lengths.to(device))).unsqueeze(2);
}

/// Takes `state` through the steps, which are dimension `time`, and returns the output of each. `mask` is optional.
Tensor walk_steps(const Tensor& gates, const Tensor& mask, int time, bool from_end, const RecurrentWeights& w,
                  TensorList& state) {
  if (gates.rank() == 2) {
    for (Tensor& part : state) part = part.unsqueeze(0);
    const Tensor outputs = walk_steps(gates.unsqueeze(1), mask, time, from_end, w, state);
    for (Tensor& part : state) part = part.squeeze(0);
    return outputs.squeeze(1);
  }
  if (detail::suits_recurrent_steps(gates, w.hh, state, time == 1)) {
    return detail::recurrent_steps(gates, w.hh, state.size() == 1 ? w.bias_hh : Tensor(),
                                   mask.defined() ? mask.squeeze(2).transpose(0, time) : mask,
                                   {.batch_first = time == 1, .from_end = from_end}, state);
  }
  const TensorList of_step = unbind(gates, time), is_within = mask.defined() ? unbind(mask) : TensorList();
  TensorList outputs(of_step.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    const size_t step = from_end ? outputs.size() - 1 - i : i;
    const TensorList next = next_state(of_step[step], state, w);
    for (size_t part = 0; part < state.size(); ++part)
      state[part] = is_within.empty() ? next[part] : where(is_within[step], next[part], state[part]);
    outputs[step] = state[0];
  }
  return stack(outputs, time);
}

/// The same for an exported model, in which the number of steps may vary. `x` has the steps first.
Tensor walk_exported(const Tensor& x, const Tensor& lengths, bool from_end, const RecurrentWeights& w,
                     TensorList& state) {
  TensorList inputs = {x, w.ih, w.hh, w.bias_ih, w.bias_hh, lengths.defined() ? lengths.to(x.device()) : lengths};
  inputs.insert(inputs.end(), state.begin(), state.end());
  const TensorList results =
      detail::export_tracer()->whole_op("recurrent").call(inputs, detail::ScanAttrs{0, from_end});
  state.assign(results.begin() + 1, results.end());
  return results[0];
}

std::string sizes_text(const RecurrentWeights& w) {
  return detail::concat(w.ih.size(1), ", ", w.hh.size(1), detail::option("bias", w.bias_ih.defined(), true));
}

}  // namespace

Recurrent::Recurrent(bool is_lstm, int64_t input_size, int64_t hidden_size, const RecurrentOptions& options)
    : is_lstm_(is_lstm), options_(options) {
  const char* name = is_lstm ? "LSTM" : "GRU";
  require_in(name, options.num_layers > 0, "num_layers must be positive but is ", options.num_layers);
  require_in(name, options.dropout >= 0 && options.dropout <= 1, "dropout must be in [0, 1] but is ", options.dropout);
  const int directions = options.bidirectional ? 2 : 1;
  for (int64_t layer = 0; layer < options.num_layers; ++layer) {
    for (int direction = 0; direction < directions; ++direction) {
      const TensorList first =
          first_weights(name, is_lstm, layer == 0 ? input_size : directions * hidden_size, hidden_size, options.bias);
      const std::string ending = "_l" + std::to_string(layer) + (direction == 1 ? "_reverse" : "");
      weights_.push_back({add_parameter("weight_ih" + ending, first[0]), add_parameter("weight_hh" + ending, first[1]),
                          add_parameter("bias_ih" + ending, first[2]), add_parameter("bias_hh" + ending, first[3])});
    }
  }
}

TensorList Recurrent::run(const Tensor& x, const TensorList& state, const Tensor& lengths) const {
  const detail::ErrorScope scope(path());
  const char* name = is_lstm_ ? "LSTM" : "GRU";
  const bool has_batch = x.rank() == 3;
  const int time = has_batch && options_.batch_first ? 1 : 0;
  const int64_t features = weights_[0].ih.size(1);
  require_in(name, (has_batch || x.rank() == 2) && x.size(-1) == features && x.size(time) > 0, "the input is ",
             x.shape(), " but must be ", options_.batch_first ? "[batch, steps, " : "[steps, batch, ", features,
             "] or [steps, ", features, "], with at least one step");
  require_in(name, has_batch || !lengths.defined(), "lengths need a batch, but the input is ", x.shape());
  Shape shape{std::ssize(weights_), weights_[0].hh.size(1)};
  if (has_batch) shape.insert(1, x.size(1 - time));
  std::vector<TensorList> states;  // for each tensor of the state, its entry for each layer and direction
  for (const Tensor& part : first_state(name, is_lstm_, state, shape, weights_[0].hh)) states.push_back(unbind(part));

  const Tensor mask = lengths.defined() ? steps_within(name, lengths, x.size(time), shape[1], x.device()) : Tensor();
  const auto without_padding = [&](const Tensor& y) {
    return mask.defined() ? where(mask.transpose(0, time), y, 0) : y;
  };

  const size_t directions = options_.bidirectional ? 2 : 1;
  Tensor y = without_padding(x);  // NaN there would reach the gradients
  for (size_t first = 0; first < weights_.size(); first += directions) {
    if (first > 0) y = dropout(y, options_.dropout, is_training());
    TensorList outputs;
    for (size_t i = first; i < first + directions; ++i) {
      TensorList current;
      for (const TensorList& part : states) current.push_back(part[i]);
      if (detail::is_exporting()) {
        const Tensor steps = walk_exported(y.transpose(0, time), lengths, i > first, weights_[i], current);
        outputs.push_back(steps.transpose(0, time));
      } else {
        const Tensor gates = input_gates(is_lstm_, y, weights_[i]);
        outputs.push_back(walk_steps(gates, mask, time, i > first, weights_[i], current));
      }
      for (size_t part = 0; part < states.size(); ++part) states[part][i] = current[part];
    }
    y = directions == 1 ? outputs[0] : cat(outputs, -1);
  }
  TensorList results = {without_padding(y)};
  for (const TensorList& part : states) results.push_back(stack(part));
  return results;
}

std::string Recurrent::extra_repr() const {
  return sizes_text(weights_[0]) + detail::option("num_layers", options_.num_layers, 1) +
         detail::option("batch_first", options_.batch_first, false) + detail::option("dropout", options_.dropout, 0) +
         detail::option("bidirectional", options_.bidirectional, false);
}

LSTMResult LSTM::operator()(const Tensor& x, const LSTMState& state, const Tensor& lengths) const {
  const TensorList results = run(x, {state.h, state.c}, lengths);
  return {results[0], {results[1], results[2]}};
}

GRUResult GRU::operator()(const Tensor& x, const Tensor& state, const Tensor& lengths) const {
  const TensorList results = run(x, {state}, lengths);
  return {results[0], results[1]};
}

RecurrentCell::RecurrentCell(bool is_lstm, int64_t input_size, int64_t hidden_size, const CellOptions& options)
    : RecurrentCell(is_lstm,
                    first_weights(is_lstm ? "LSTMCell" : "GRUCell", is_lstm, input_size, hidden_size, options.bias)) {}

RecurrentCell::RecurrentCell(bool is_lstm, const TensorList& parameters)
    : weight_ih(add_parameter("weight_ih", parameters[0])),
      weight_hh(add_parameter("weight_hh", parameters[1])),
      bias_ih(add_parameter("bias_ih", parameters[2])),
      bias_hh(add_parameter("bias_hh", parameters[3])),
      is_lstm_(is_lstm) {}

TensorList RecurrentCell::run(const Tensor& x, const TensorList& state) const {
  const detail::ErrorScope scope(path());
  const char* name = is_lstm_ ? "LSTMCell" : "GRUCell";
  require_in(name, (x.rank() == 1 || x.rank() == 2) && x.size(-1) == weight_ih.size(1), "the input is ", x.shape(),
             " but must be [batch, ", weight_ih.size(1), "] or [", weight_ih.size(1), ']');
  Shape shape = x.shape();
  shape[-1] = weight_hh.size(1);
  const RecurrentWeights w{weight_ih, weight_hh, bias_ih, bias_hh};
  const TensorList before = first_state(name, is_lstm_, state, shape, weight_hh);
  return next_state(input_gates(is_lstm_, x, w), before, w);
}

std::string RecurrentCell::extra_repr() const { return sizes_text({weight_ih, weight_hh, bias_ih, bias_hh}); }

LSTMState LSTMCell::operator()(const Tensor& x, const LSTMState& state) const {
  const TensorList next = run(x, {state.h, state.c});
  return {next[0], next[1]};
}

Tensor GRUCell::operator()(const Tensor& x, const Tensor& state) const { return run(x, {state})[0]; }

}  // namespace kiln::nn
