#pragma once

#include "kiln/detail/kernel_tools.h"
#include "kiln/detail/op_attrs.h"

/// Which of attention's weights a dropout keeps, as a bit for each. Drawing costs more than the rest of the work on a
/// weight, and the kernels meet each weight three times, so the op `dropout_bits` draws once for all of them.
///
/// The bits are i32 [batch, heads, queries, words], with key j at bit j % 32 of word j / 32. Those past the last key,
/// and of keys that a causal query does not see, are 0.
namespace kiln::attention {

using BitsWord = uint32_t;
inline constexpr int word_bits = 32;

KILN_HOST_DEVICE int64_t words_for(int64_t keys) { return ceil_div(keys, word_bits); }

struct DropoutBitsAttrs {
  detail::DropoutAttrs dropout;
  int64_t keys;
  bool is_causal;

  /// How many bits are drawn for the word of a query's row that starts at `key`.
  KILN_HOST_DEVICE int drawn(int64_t query, int64_t key) const {
    const int64_t left = (is_causal && query < keys ? query + 1 : keys) - key;
    return left < 0 ? 0 : static_cast<int>(left < word_bits ? left : word_bits);
  }
};

/// The bits for weights of this shape: the choices of the op `dropout` with these attributes and this `base`.
Tensor dropout_bits(const Shape& weights, Device device, bool is_causal, const detail::DropoutAttrs& dropout,
                    const Tensor& base);

/// The bits as bool [batch, heads, queries, keys].
Tensor unpacked(const Tensor& bits, int64_t keys);

/// Up to 32 bools, `stride` apart, as a word.
BitsWord packed(const bool* values, int64_t stride, int64_t count);

}  // namespace kiln::attention
