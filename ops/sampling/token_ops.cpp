#include "sampling/token_ops.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "kiln/kernel.h"

namespace kiln::sampling {
namespace {

void check_row(const Call& call, size_t input, DType dtype, int64_t bins) {
  const Tensor& row = call.input(input);
  require(row.dtype() == dtype && row.shape() == Shape{1, bins}, "input ", input, " is ", row.dtype(), " ", row.shape(),
          " but must be ", dtype, " ", Shape{1, bins});
}

void infer_record(Call& call) {
  const Tensor& tokens = call.input(0);
  const int64_t rows = std::ssize(call.inputs()) - 1;
  require(tokens.dtype() == DType::i64 && tokens.rank() == 2 && tokens.size(0) == rows, "tokens is ", tokens.dtype(),
          " ", tokens.shape(), " but must be i64 [", rows, ", length]");
  for (int64_t i = 1; i <= rows; ++i) {
    check_row(call, i, call.input(1).dtype() == DType::boolean ? DType::boolean : DType::i32, call.input(1).numel());
    call.will_write(i);
  }
}

/// Checks every token before it records any.
void record_on_cpu(const Call& call) {
  const auto* tokens = call.in<int64_t>(0);
  const int64_t length = call.input(0).size(1);
  const int64_t count = call.input(0).numel();
  const int64_t bins = call.input(1).numel();
  for (int64_t i = 0; i < count; ++i) {
    if (tokens[i] < 0 || tokens[i] >= bins) IndexError(call, "token").report(tokens[i], i, bins);
  }
  for (int64_t i = 0; i < count; ++i) {
    const Tensor& row = call.input(1 + i / length);
    if (row.dtype() == DType::boolean) {
      row.data<bool>()[tokens[i]] = true;
    } else {
      ++row.data<int32_t>()[tokens[i]];
    }
  }
}

std::vector<Sample> record_samples() {
  const auto row = [](DType dtype) { return randint(0, 2, {1, 6}).to(dtype); };
  return {{{randint(0, 6, {2, 9}), row(DType::i32), row(DType::i32)}},
          {{randint(0, 6, {1, 3}), row(DType::boolean)}},
          {{randint(0, 6, {1, 0}), row(DType::i32)}}};
}

/// Only the bins that tokens name are touched.
Cost record_cost(const Call& call) {
  const auto count = static_cast<double>(call.input(0).numel());
  return {count * (sizeof(int64_t) + 2 * sizeof(int32_t)), count};
}

void infer_penalties(Call& call) {
  const auto& [repetition, frequency, presence] = call.attrs<Penalties>();
  require(repetition >= FLT_MIN && repetition <= FLT_MAX, "repetition is ", repetition,
          " but must be above 0 and finite in f32");
  require(std::abs(frequency) <= FLT_MAX, "frequency is ", frequency, " but must be finite in f32");
  require(std::abs(presence) <= FLT_MAX, "presence is ", presence, " but must be finite in f32");
  const Tensor& logits = call.input(0);
  require(is_floating(logits.dtype()), "logits is ", logits.dtype(), " but must be floating");
  require(logits.rank() == 2 && std::ssize(call.inputs()) == 1 + 2 * logits.size(0), "logits is ", logits.shape(),
          " but must be [n, vocabulary], followed by n pairs of counts and prompt masks");
  for (size_t i = 1; i < call.inputs().size(); ++i)
    check_row(call, i, i % 2 == 1 ? DType::i32 : DType::boolean, logits.size(1) + 1);
  call.add_output(logits.shape(), logits.dtype());
}

template <class T>
void penalise_row(const Call& call, int64_t row) {
  using C = Compute<T>;
  const Tensor& logits = call.input(0);
  const int64_t vocabulary = logits.size(1);
  const int64_t step = logits.stride(1);
  const Penalise<C> penalise(call.attrs<Penalties>());
  const History history = History::of(call, row);
  const auto* in_prompt = reinterpret_cast<const uint8_t*>(history.in_prompt);  // loads of bool do not vectorise
  const T* from = call.in<T>(0) + row * logits.stride(0);
  T* to = call.out<T>() + row * vocabulary;
  for (int64_t i = 0; i < vocabulary; ++i)
    to[i] = convert<T>(penalise(convert<C>(from[i * step]), history.counts[i], in_prompt[i] != 0));
}

void penalise_on_cpu(const Call& call) {
  const Tensor& logits = call.input(0);
  with_floating(logits.dtype(), [&]<class T>() {
    parallel_for(logits.size(0), grain_for(2 * logits.size(1)), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) penalise_row<T>(call, row);
    });
  });
}

std::vector<Sample> penalty_samples() {
  const auto sample = [](int64_t rows, int64_t vocabulary) {
    TensorList inputs{randn({rows, vocabulary}, {DType::f64})};
    for (int64_t row = 0; row < rows; ++row) {
      inputs.push_back(randint(0, 3, {1, vocabulary + 1}).to(DType::i32));
      inputs.push_back(randint(0, 2, {1, vocabulary + 1}).to(DType::boolean));
    }
    return Sample{inputs, Penalties{1.5, 0.25, 0.5}};
  };
  return {sample(3, 21), sample(1, 1), sample(0, 4)};
}

const Op& record_op = define_op({
    .name = "record_tokens",
    .infer = infer_record,
    .kernels = {{.name = "scatter", .run = record_on_cpu}},
    .samples = record_samples,
    .cost = record_cost,
});

const Op& penalties_op = define_op({
    .name = "apply_penalties",
    .infer = infer_penalties,
    .kernels = {{.name = "strided_logits",
                 .priority = 1,
                 .strided = true,
                 .accepts = has_contiguous_histories,
                 .run = penalise_on_cpu},
                {.name = "contiguous", .run = penalise_on_cpu}},
    .samples = penalty_samples,
});

}  // namespace

const Op& record_tokens_op() { return record_op; }
const Op& apply_penalties_op() { return penalties_op; }

bool has_contiguous_histories(const Call& call) {
  return std::all_of(call.inputs().begin() + 1, call.inputs().end(),
                     [](const Tensor& row) { return row.is_contiguous(); });
}

}  // namespace kiln::sampling
