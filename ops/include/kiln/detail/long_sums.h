#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace kiln::detail {

/// Keeps running sums accurate however many terms they take. Each addition loses the digits of its term that lie below
/// the sum's last, and past 2^24 equal terms an f32 sum no longer grows at all. So after every `chain` terms, the sums
/// move into totals, and what that addition loses stays behind in them (Kahan's method).
///
/// The caller adds to `sums` as it likes and calls `added`. After `finish`, `sums` holds the results.
template <class C>
struct LongSums {
  static constexpr int64_t chain = 128;

  C* sums;
  C* totals;  ///< As long as `sums`. It need not be cleared, and is untouched below `chain` terms.
  int64_t size;
  int64_t terms = 0;

  /// How many totals are needed.
  static constexpr int64_t room(int64_t count, int64_t most_terms) { return most_terms >= chain ? count : 0; }

  void added(int64_t count = 1) {
    const int64_t carries = terms / chain;
    terms += count;
    if (terms / chain == carries) return;
    if (carries == 0) std::fill_n(totals, size, C{0});
    for (int64_t i = 0; i < size; ++i) {
      const C total = totals[i] + sums[i], lost = sums[i] - (total - totals[i]);
      sums[i] = std::isfinite(lost) ? lost : C{0};
      totals[i] = total;
    }
  }

  void finish() const {
    if (terms < chain) return;
    for (int64_t i = 0; i < size; ++i) sums[i] += totals[i];
  }
};

}  // namespace kiln::detail
