#pragma once

#include <vector>

#include "kiln/nn/module.h"

namespace kiln::detail {

/// The parameters of one direction of one layer. The biases may be undefined.
struct RecurrentWeights {
  Tensor &ih, &hh, &bias_ih, &bias_hh;
};

}  // namespace kiln::detail

/// A recurrent layer's parameters start uniform within 1 / sqrt(hidden_size), and a state that is left out as zeros.
namespace kiln::nn {

/// What an LSTM carries from step to step: its last output, and its memory.
struct LSTMState {
  Tensor h, c;
};

/// Options of `LSTM` and `GRU`.
struct RecurrentOptions {
  int64_t num_layers = 1;
  bool bias = true;
  bool batch_first = false;    ///< Whether the input and the output are [batch, steps, features].
  double dropout = 0.0;        ///< Of the output of each layer but the last, in training mode.
  bool bidirectional = false;  ///< Whether each layer also reads from the end. The output joins both directions.
};

/// It takes input [steps, batch, input_size], and gives the last layer's output at each step, and the last state. A
/// state's tensors are [num_layers * directions, batch, hidden_size]. All may lack the batch. With integer `lengths`
/// [batch], a sequence ends after so many steps: its state stops there, and its later outputs are 0.
class Recurrent : public Module {
 public:
  /// For code that serves both kinds: takes the state's tensors, and gives the output and then those of the last state.
  TensorList run(const Tensor& x, const TensorList& state, const Tensor& lengths) const;
  std::string extra_repr() const override;

 protected:
  Recurrent(bool is_lstm, int64_t input_size, int64_t hidden_size, const RecurrentOptions& options);

 private:
  bool is_lstm_;
  RecurrentOptions options_;
  std::vector<detail::RecurrentWeights> weights_;  // by layer, then by direction
};

/// The result of `LSTM`.
struct LSTMResult {
  Tensor output;
  LSTMState state;
};

/// Long short-term memory.
class LSTM : public Recurrent {
 public:
  LSTM(int64_t input_size, int64_t hidden_size, const RecurrentOptions& options = {})
      : Recurrent(true, input_size, hidden_size, options) {}
  LSTMResult operator()(const Tensor& x, const LSTMState& state = {}, const Tensor& lengths = {}) const;
};

/// The result of `GRU`.
struct GRUResult {
  Tensor output, state;
};

/// Gated recurrent units.
class GRU : public Recurrent {
 public:
  GRU(int64_t input_size, int64_t hidden_size, const RecurrentOptions& options = {})
      : Recurrent(false, input_size, hidden_size, options) {}
  GRUResult operator()(const Tensor& x, const Tensor& state = {}, const Tensor& lengths = {}) const;
};

/// Options of `LSTMCell` and `GRUCell`.
struct CellOptions {
  bool bias = true;
};

/// It takes input [batch, input_size] and a state of [batch, hidden_size], which may both lack the batch, and gives the
/// next state.
class RecurrentCell : public Module {
 public:
  /// For code that serves both kinds: from the state's tensors to the next ones.
  TensorList run(const Tensor& x, const TensorList& state) const;
  std::string extra_repr() const override;

  Tensor& weight_ih;  ///< [gates * hidden_size, input_size], for the 4 gates of an LSTM or the 3 of a GRU
  Tensor& weight_hh;  ///< [gates * hidden_size, hidden_size]
  Tensor& bias_ih;    ///< [gates * hidden_size], or undefined
  Tensor& bias_hh;    ///< likewise, or undefined

 protected:
  RecurrentCell(bool is_lstm, int64_t input_size, int64_t hidden_size, const CellOptions& options);

 private:
  RecurrentCell(bool is_lstm, const TensorList& parameters);

  bool is_lstm_;
};

/// One step of an `LSTM`.
class LSTMCell : public RecurrentCell {
 public:
  LSTMCell(int64_t input_size, int64_t hidden_size, const CellOptions& options = {})
      : RecurrentCell(true, input_size, hidden_size, options) {}
  LSTMState operator()(const Tensor& x, const LSTMState& state = {}) const;
};

/// One step of a `GRU`.
class GRUCell : public RecurrentCell {
 public:
  GRUCell(int64_t input_size, int64_t hidden_size, const CellOptions& options = {})
      : RecurrentCell(false, input_size, hidden_size, options) {}
  Tensor operator()(const Tensor& x, const Tensor& state = {}) const;
};

}  // namespace kiln::nn
