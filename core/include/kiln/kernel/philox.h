#pragma once

#include <cstdint>

#include "kiln/random.h"
#include "kiln/tensor.h"

namespace kiln {

/// One random op's share of the sequence. The op takes `state` as an attribute and `base` as an optional input, and
/// is then a pure function: its backward rule can repeat a mask without storing it.
struct Draw {
  RandomState state;
  /// Defined only in a compiled step: two i64 on the device, set before each replay, to be added to `state`.
  Tensor base;
};

/// Takes the next draw, for an op on `device`.
Draw next_draw(Device device);

/// Philox4x32-10 (Salmon et al., 2011): 128 random bits for each index, the same on every device.
class Philox {
 public:
  /// The bits for one index.
  struct Bits {
    uint32_t word[4];
  };

  /// `base` is the data of `Draw::base`, or null. In a CUDA kernel, construct it on the device.
  KILN_HOST_DEVICE Philox(RandomState state, const int64_t* base)
      : seed_(state.seed + (base != nullptr ? static_cast<uint64_t>(base[0]) : 0)),
        draw_(state.draw + (base != nullptr ? static_cast<uint64_t>(base[1]) : 0)) {}

  KILN_HOST_DEVICE Bits operator()(uint64_t index) const {
    uint32_t a = low(index), b = high(index), c = low(draw_), d = high(draw_);
    for (uint32_t round = 0; round < 10; ++round) {
      const uint64_t first = uint64_t{0xD2511F53U} * a, second = uint64_t{0xCD9E8D57U} * c;
      a = high(second) ^ b ^ (low(seed_) + round * 0x9E3779B9U);
      b = low(second);
      c = high(first) ^ d ^ (high(seed_) + round * 0xBB67AE85U);
      d = low(first);
    }
    return {{a, b, c, d}};
  }

 private:
  KILN_HOST_DEVICE static uint32_t low(uint64_t x) { return static_cast<uint32_t>(x); }
  KILN_HOST_DEVICE static uint32_t high(uint64_t x) { return static_cast<uint32_t>(x >> 32); }

  uint64_t seed_, draw_;
};

}  // namespace kiln
