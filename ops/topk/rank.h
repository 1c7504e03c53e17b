#pragma once

#include "kiln/detail/kernel_tools.h"
#include "kiln/detail/op_attrs.h"

/// topk_indices(x [..., n]) -> i64 [..., k]. Each element becomes a rank: an unsigned number with its value in the
/// upper half and its index in the lower. No two of a row are equal, and the least k are the answer, in order.
namespace kiln::detail {

/// Half of a rank.
template <class Rank>
using RankHalf = std::conditional_t<sizeof(Rank) == 8, uint32_t, uint64_t>;

template <class Rank, class T>
KILN_HOST_DEVICE Rank rank_of(T value, int64_t index, bool largest) {
  using Key = RankHalf<Rank>;
  constexpr int bits = 8 * sizeof(Key);
  constexpr Key sign = Key{1} << (bits - 1);
  Key key;  // in the values' order, with NaN last and one zero
  if constexpr (std::is_integral_v<T>) {
    key = static_cast<Key>(value) ^ sign;
  } else {
    using Real = std::conditional_t<bits == 32, float, double>;
    const auto real = convert<Real>(value);
    const auto raw = bit_cast<Key>(real);
    key = math::is_nan(real) ? ~Key{0} : real < 0 ? ~raw : raw | sign;
  }
  return Rank{largest ? ~key : key} << bits | static_cast<Key>(index);
}

template <class Rank>
KILN_HOST_DEVICE int64_t index_of(Rank rank) {
  return static_cast<int64_t>(static_cast<RankHalf<Rank>>(rank));
}

/// Calls `body.operator()<Rank>()` with the narrowest rank that holds the elements and indices of the call's input.
template <class Body>
decltype(auto) with_rank(const Call& call, const Body& body) {
  const Tensor& x = call.input(0);
  if (size_of(x.dtype()) <= 4 && x.size(-1) <= INT32_MAX) return body.template operator()<uint64_t>();
  return body.template operator()<__uint128_t>();
}

}  // namespace kiln::detail
