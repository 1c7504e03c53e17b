#pragma once

#include <algorithm>
#include <cstddef>
#include <map>

namespace kiln::detail {

/// How much an allocator may reserve before it gives free segments back: twice the most that has been in use.
///
/// A few steady loops need more than that, such as one that goes round several streams, each with segments of its own.
/// They would free and allocate the same segments for ever. So when a request is over the budget for a second time,
/// and the use of memory has not grown in between, the budget rises instead.
class CacheBudget {
 public:
  void note_use(size_t bytes_in_use) { peak_ = std::max(peak_, bytes_in_use); }

  /// The budget, once a request has brought the memory in use to this.
  size_t bytes(size_t bytes_in_use) const { return std::max({least, 2 * peak_, 2 * bytes_in_use, raised_}); }

  /// For a request that would go over the budget: whether to give segments back. If not, the budget has risen.
  bool should_release_for(size_t request) {
    const auto [earlier, is_new] = peak_at_release_.try_emplace(request, peak_);
    if (is_new || peak_ > earlier->second + earlier->second / 8) {
      earlier->second = peak_;
      return true;
    }
    raised_ = bytes(0) / 2 * 3;
    return false;
  }

 private:
  static constexpr size_t least = size_t{64} << 20;  // a few of the segments that small blocks share

  size_t peak_ = 0;  // not that of the statistics, which a program may reset at every step
  size_t raised_ = 0;
  std::map<size_t, size_t> peak_at_release_;  // by the size of the request
};

}  // namespace kiln::detail
