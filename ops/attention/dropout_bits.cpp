#include "attention/dropout_bits.h"

#include <cstring>

#include "kiln/detail/cpu_rows.h"
#include "kiln/ops.h"
#include "random/batches.h"
#include "random/distributions.h"

namespace kiln::attention {
namespace {

/// The choices for a run of weights, which moves on as later ones are asked for.
class DrawnRun {
 public:
  DrawnRun(const detail::DropoutAttrs& dropout, const int64_t* base) : state_(dropout.state), drop_(dropout.p) {
    if (base != nullptr) state_ = {state_.seed + base[0], state_.draw + base[1]};
  }

  BitsWord word_at(int64_t first, int count) {
    if (count == 0) return 0;
    if (first + count > start_ + length) draw_from(first / 4);
    return packed(&keeps_[first - start_], 1, count);
  }

 private:
  static constexpr int64_t length = 4 * std::tuple_size_v<detail::BitsBatch>;

  void draw_from(int64_t counter) {
    start_ = 4 * counter;
    detail::BitsBatch batch;
    detail::fill_batch(state_, counter, batch);
    uint32_t words[length];
    std::memcpy(words, batch.data(), sizeof(words));
    detail::with_vectors_for<float>([&](auto /*bytes*/) {
      const detail::Drop<float> drop = drop_;  // which no store can change
      const uint32_t* const from = words;
      bool* const to = keeps_;
#pragma omp simd
      for (int64_t i = 0; i < length; ++i) to[i] = drop.keeps(from[i]);
    });
  }

  RandomState state_;
  detail::Drop<float> drop_;
  int64_t start_ = -length;
  bool keeps_[length] = {};
};

void draw_bits_on_cpu(const Call& call) {
  const Tensor& bits = call.input(0);
  const auto& attrs = call.attrs<DropoutBitsAttrs>();
  const int64_t queries = bits.size(2), words = bits.size(3);
  parallel_for(bits.numel() / words, grain_for(4 * attrs.keys), [&](int64_t begin, int64_t end) {
    DrawnRun run(attrs.dropout, call.in<int64_t>(1));
    BitsWord* to = static_cast<BitsWord*>(bits.raw_data()) + begin * words;
    for (int64_t row = begin; row < end; ++row) {
      for (int64_t key = 0; key < attrs.keys; key += word_bits)
        *to++ = run.word_at(row * attrs.keys + key, attrs.drawn(row % queries, key));
    }
  });
}

const Op& dropout_bits_op = define_op({
    .name = "dropout_bits",
    .infer =
        [](Call& call) {
          const Tensor& bits = call.input(0);
          const int64_t words = words_for(call.attrs<DropoutBitsAttrs>().keys);
          require(bits.dtype() == DType::i32 && bits.rank() == 4 && bits.size(3) == words,
                  "needs i32 [batch, heads, queries, ", words, "] but got ", bits.dtype(), ' ', bits.shape());
          call.will_write(0);
        },
    .kernels = {{.name = "philox", .run = draw_bits_on_cpu}},
    .samples =
        [] {
          const auto sample = [](int64_t queries, int64_t keys, bool is_causal) {
            return Sample{{zeros({2, 1, queries, words_for(keys)}, {DType::i32})},
                          DropoutBitsAttrs{{{1, 2}, 0.3}, keys, is_causal}};
          };
          return std::vector<Sample>{sample(3, 65, false), sample(40, 39, true), sample(2, 0, false)};
        },
});

}  // namespace

Tensor dropout_bits(const Shape& weights, Device device, bool is_causal, const detail::DropoutAttrs& dropout,
                    const Tensor& base) {
  Tensor bits = empty({weights[0], weights[1], weights[2], words_for(weights[3])}, {DType::i32, device});
  dropout_bits_op.call({bits, base}, DropoutBitsAttrs{dropout, weights[3], is_causal});
  return bits;
}

// A product of i32 wraps, so one with a power of 2 brings a bit to the sign's place, and drops those above it.
Tensor unpacked(const Tensor& bits, int64_t keys) {
  std::vector<int32_t> powers(word_bits);
  for (int i = 0; i < word_bits; ++i) powers[i] = static_cast<int32_t>(1U << (word_bits - 1 - i));
  const Tensor shifted = bits.unsqueeze(-1) * tensor(powers, {word_bits}, {.device = bits.device()});
  return (shifted < 0).flatten(-2).slice(-1, 0, keys);
}

BitsWord packed(const bool* values, int64_t stride, int64_t count) {
  BitsWord word = 0;
  int64_t i = 0;
  for (; stride == 1 && i + 8 <= count; i += 8) {
    uint64_t eight;
    std::memcpy(&eight, values + i, sizeof(eight));
    word |= static_cast<BitsWord>(eight * 0x0102040810204080U >> 56) << i;  // byte n lands on bit 56 + n
  }
  for (; i < count; ++i) word |= BitsWord{values[i * stride]} << i;
  return word;
}

}  // namespace kiln::attention
