// A thread takes a range of rows, and adds each one's entries in their order, so no sum depends on the threads.
#include <algorithm>
#include <array>

#include "index/index_add.h"
#include "kiln/detail/cpu_rows.h"
#include "kiln/detail/long_sums.h"

namespace kiln::detail {
namespace {

/// Rows of fewer elements cost less than the work of finding their ends.
constexpr int64_t least_wide_row = 8;
/// How many elements of narrow rows, in neighbouring matrices, share the work of reading an entry.
constexpr int64_t most_narrow_lanes = 64;

/// The work on one of the `outer` matrices or, if their rows are narrow, on `depth` of them.
template <class T>
class RowAdder {
  using C = Compute<T>;

 public:
  RowAdder(const IndexAdd<T>& call, int64_t outer, int64_t depth) : call_(call) {
    call_.outer = std::min(depth, call.outer - outer);
    call_.source += outer * call.source_rows * call.inner;
    call_.out += outer * call.sorted.rows * call.inner;
    if (call.base != nullptr) call_.base += outer * call.sorted.rows * call.inner;
  }

  void write_rows(int64_t begin, int64_t end) const {
    const SortedIndex& sorted = call_.sorted;
    const int64_t first = sorted.start_of(begin), last = sorted.start_of(end);
    if (call_.inner < least_wide_row) {
      keep_rows(begin, (call_.outer - 1) * sorted.rows + end);
      if (call_.outer * call_.inner == 1) return add_narrow_rows(first, last, std::integral_constant<int, 1>());
      return add_narrow_rows(first, last, call_.outer * call_.inner);
    }
    for (int64_t position = first; position < last;) {
      const int64_t row = sorted.row_at(position), next = sorted.start_of(row + 1);
      keep_rows(begin, row);
      for (int64_t column = 0; column < call_.inner; column += chunk) add_columns(row, column, position, next, last);
      begin = row + 1;
      position = next;
    }
    keep_rows(begin, end);
  }

 private:
  static constexpr int64_t chunk = 1024;
  /// The rows of the source lie anywhere, so those of a later entry are fetched meanwhile, up to so many bytes.
  static constexpr int64_t entries_ahead = 8, bytes_ahead = 256;

  /// For rows that no entry names.
  void keep_rows(int64_t begin, int64_t end) const {
    if (begin == end) return;
    const int64_t first = begin * call_.inner, bytes = (end - begin) * call_.inner * sizeof(T);
    void* to = call_.out + first;
    call_.base != nullptr ? std::memcpy(to, call_.base + first, bytes) : std::memset(to, 0, bytes);
  }

  /// Each entry stores its row's sum so far, since a branch at the end of each row would be hard to predict.
  template <class Count>
  void add_narrow_rows(int64_t first, int64_t last, Count lanes) const {
    using Total = std::conditional_t<std::is_integral_v<T>, int64_t, double>;
    const IndexAdd<T> call = call_;  // which the stores cannot alias
    struct Lane {
      int64_t from, to, head;
      Total start[2];  // for a row's first entry, and for a later one
    };
    std::array<Lane, most_narrow_lanes> all;
    for (int64_t matrix = 0, i = 0; i < lanes; ++matrix) {
      for (int64_t column = 0; column < call.inner; ++column) {
        all[i++] = {matrix * call.source_rows * call.inner + column,
                    matrix * call.sorted.rows * call.inner + column,
                    call.heads > 1 ? column / call.head_size : 0,
                    {}};
      }
    }
    for (int64_t position = first, previous = -1; position < last; ++position) {
      const int64_t row = call.sorted.row_at(position), entry = call.sorted.entry_at(position);
      const T* source = call.source + call.source_row(entry) * call.inner;
      for (int64_t i = 0; i < lanes; ++i) {
        auto& [from, to, head, start] = all[i];
        if (call.base != nullptr) start[0] = convert<Total>(call.base[row * call.inner + to]);
        start[1] = start[row == previous] + convert<C>(source[from]) * call.factor_of(entry, head);
        call.out[row * call.inner + to] = convert<T>(start[1]);
      }
      previous = row;
    }
  }

  /// Writes a chunk of the row whose entries are at [first, end). The thread's last position is before `last`.
  void add_columns(int64_t row, int64_t column, int64_t first, int64_t end, int64_t last) const {
    const int64_t width = std::min(chunk, call_.inner - column), at = row * call_.inner + column;
    std::array<C, chunk> sums, totals;
    const T* base = call_.base != nullptr ? call_.base + at : nullptr;
#pragma omp simd
    for (int64_t i = 0; i < width; ++i) sums[i] = base != nullptr ? convert<C>(base[i]) : C{0};
    LongSums<C> running{sums.data(), totals.data(), width};
    for (int64_t position = first; position < end; ++position) {
      if (column == 0) prefetch(position, last);
      add_entry(call_.sorted.entry_at(position), column, width, sums.data());
      running.added();
    }
    running.finish();
    T* out = call_.out + at;
#pragma omp simd
    for (int64_t i = 0; i < width; ++i) out[i] = convert<T>(sums[i]);
  }

  /// Fetches the row of a later entry, and for one that is later still, what says where its row is.
  void prefetch(int64_t position, int64_t last) const {
    const int64_t entry = call_.sorted.entry_at(std::min(position + entries_ahead, last - 1));
    const int64_t later = call_.sorted.entry_at(std::min(position + 2 * entries_ahead, last - 1));
    if (call_.from.is_given()) __builtin_prefetch(call_.from.address_of(later));
    if (call_.factor != nullptr) __builtin_prefetch(call_.factor + later * call_.heads);
    const auto* bytes = reinterpret_cast<const char*>(call_.source + call_.source_row(entry) * call_.inner);
    for (int64_t i = 0; i < std::min<int64_t>(call_.inner * sizeof(T), bytes_ahead); i += 64)
      __builtin_prefetch(bytes + i);
  }

  void add_entry(int64_t entry, int64_t column, int64_t width, C* sums) const {
    const T* values = call_.source + call_.source_row(entry) * call_.inner + column;
    if (call_.head_size == 1) {
      const T* factors = call_.factor + entry * call_.heads + column;
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) sums[i] += convert<C>(values[i]) * convert<C>(factors[i]);
      return;
    }
    for (int64_t head = column > 0 ? column / call_.head_size : 0, first = 0; first < width; ++head) {
      const int64_t end = std::min(width, (head + 1) * call_.head_size - column);
      const C factor = call_.factor_of(entry, head);
#pragma omp simd
      for (int64_t i = first; i < end; ++i) sums[i] += convert<C>(values[i]) * factor;
      first = end;
    }
  }

  IndexAdd<T> call_;
};

template <class T>
void add_sorted_rows(const IndexAdd<T>& call) {
  call.check_index();
  const SortedIndex& sorted = call.sorted;
  const int64_t work = (sorted.entries + sorted.rows) * (call.inner + 4);
  // The ranges have about as many entries each, since real indices name some rows far more often than others.
  const int64_t parts = std::clamp<int64_t>(work / parallel_grain, 1, ceil_div(num_threads(), call.outer));
  const auto first_row = [&](int64_t part) {
    if (part == 0 || part == parts || sorted.entries < parts) return sorted.rows * part / parts;
    return sorted.row_at(sorted.entries * part / parts);
  };
  const bool is_small = call.inner < least_wide_row && work < parallel_grain / 16;  // and so in one part
  const int64_t depth = is_small ? most_narrow_lanes / call.inner : 1;
  parallel_for(ceil_div(call.outer, depth) * parts, grain_for(depth * work / parts), [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const RowAdder<T> adder(call, task / parts * depth, depth);
      const int64_t first = first_row(task % parts), last = first_row(task % parts + 1);
      with_vectors_for<T>([&](auto /*bytes*/) { adder.write_rows(first, last); });
    }
  });
}

}  // namespace

void add_sorted_rows_on_cpu(const Call& call) {
  with_dtype(call.output().dtype(), [&]<class T>() { add_sorted_rows(IndexAdd<T>(call)); });
}

}  // namespace kiln::detail
