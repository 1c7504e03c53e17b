// Attention on the CPU. A thread takes whole heads, and of each a panel of queries at a time, whose scores,
// [keys, width], stay in the cache.
#include <algorithm>

#include "attention/cpu_panel.h"
#include "kiln/detail/long_sums.h"

namespace kiln::attention {
namespace {

using panel::height;
using panel::multiply;

constexpr int64_t round_up(int64_t count, int64_t step) { return ceil_div(count, step) * step; }

template <class T>
Matrix<T> transposed(const Matrix<T>& matrix) {
  return {matrix.data, matrix.column_stride, matrix.row_stride};
}

template <class To, class From>
[[gnu::noinline]] void copy_matrix(Matrix<To> to, Matrix<From> from, int64_t rows, int64_t columns) {
  if (to.column_stride == 1 && from.column_stride == 1) {
    for (int64_t i = 0; i < rows; ++i) detail::convert_row(&to(i, 0), &from(i, 0), columns);
    return;
  }
  if constexpr (std::is_same_v<To, float> && std::is_same_v<From, float>) {
    if (to.row_stride == 1 && from.column_stride == 1)
      return detail::transpose_words(to.data, to.column_stride, from.data, from.row_stride, rows, columns);
    if (to.column_stride == 1 && from.row_stride == 1)
      return detail::transpose_words(to.data, to.row_stride, from.data, from.column_stride, columns, rows);
  }
  for (int64_t i = 0; i < rows; ++i) {
#pragma GCC unroll 1
    for (int64_t j = 0; j < columns; ++j) to(i, j) = convert<To>(from(i, j));
  }
}

/// One thread's buffers, which are padded with zeros to whole vectors, and the work on them.
template <class C>
class Worker {
 public:
  /// With null `memory` it only counts.
  Worker(const Problem& p, bool is_grad, C* memory)
      : p_(p),
        scale_(static_cast<C>(p.scale)),
        width_(panel::width<C>()),
        padded_keys_(round_up(p.keys, height)),
        head_columns_(round_up(p.head_size, width_)),
        value_columns_(round_up(p.value_size, width_)) {
    const auto take = [&](int64_t rows, int64_t columns) {
      const Matrix<C> matrix{memory == nullptr ? nullptr : memory + size_, columns, 1};
      size_ += rows * columns;
      return matrix;
    };
    key_ = take(padded_keys_, head_columns_);
    value_ = take(padded_keys_, value_columns_);
    scores_ = take(padded_keys_, width_);
    panel_ = take(std::max(head_columns_, value_columns_), width_);
    if (is_grad) {
      dkey_ = take(padded_keys_, head_columns_);
      dvalue_ = take(padded_keys_, value_columns_);
      slopes_ = take(padded_keys_, width_);
      query_ = take(width_, head_columns_);
      dout_ = take(width_, value_columns_);
      out_ = take(value_columns_, width_);
    }
    if (memory != nullptr) std::fill_n(memory, size_, C{0});
    panel_totals_ = take(std::max(head_columns_, value_columns_), width_);
    if (is_grad) key_totals_ = take(padded_keys_, head_columns_ + value_columns_);
  }

  int64_t size() const { return size_; }

  void forward(Head head) {
    begin(head);
    while (next_panel()) {
      find_scores();
      Each factors, log_sums;
      panel::exponentiate(scores_.data, seen_, factors, log_sums);
      for (int64_t lane = 0; lane < count_; ++lane) p_.log_sum.of<C>(head)(first_ + lane, 0) = log_sums[lane];
      sum_over_keys(value_, scores_, p_.value_size, 1);
      panel::scale_lanes(panel_.data, p_.value_size, factors);
      write(p_.out, first_, transposed(panel_), count_, p_.value_size);
    }
  }

  void backward(Head head) {
    begin(head);
    Sums running{dkey_.data, key_totals_.data, padded_keys_ * (head_columns_ + value_columns_)};  // dvalue_ follows
    std::fill_n(running.sums, running.size, C{0});
    while (next_panel()) {
      find_scores();
      find_slopes();
      read(query_, p_.query, first_, count_, p_.head_size);
      add_over_panel(dvalue_, scores_, dout_, 1);
      add_over_panel(dkey_, slopes_, query_, scale_);
      sum_over_keys(key_, slopes_, p_.head_size, scale_);
      write(p_.dquery, first_, transposed(panel_), count_, p_.head_size);
      running.added();
    }
    running.finish();
    write(p_.dkey, 0, dkey_, p_.keys, p_.head_size);
    write(p_.dvalue, 0, dvalue_, p_.keys, p_.value_size);
  }

 private:
  using Each = panel::Each<C>;
  using Sums = detail::LongSums<C>;

  void read(const Matrix<C>& to, const Heads& from, int64_t first, int64_t count, int64_t columns) const {
    if (from.data == nullptr) return;  // an empty tensor has no address to step from
    with_element([&]<class T>() { copy_matrix(to, rows_from(from.of<T>(head_), first), count, columns); });
  }

  void write(const Heads& to, int64_t first, const Matrix<C>& from, int64_t count, int64_t columns) const {
    if (to.data == nullptr) return;
    with_element([&]<class T>() { copy_matrix(rows_from(to.of<T>(head_), first), from, count, columns); });
  }

  template <class T>
  static Matrix<T> rows_from(const Matrix<T>& matrix, int64_t first) {
    return {matrix.data + first * matrix.row_stride, matrix.row_stride, matrix.column_stride};
  }

  template <class Body>
  void with_element(const Body& body) const {
    with_floating(p_.dtype, [&]<class T>() {
      if constexpr (std::is_same_v<Compute<T>, C>) body.template operator()<T>();
    });
  }

  void begin(Head head) {
    head_ = head;
    first_ = count_ = 0;
    read(key_, p_.key, 0, p_.keys, p_.head_size);
    read(value_, p_.value, 0, p_.keys, p_.value_size);
  }

  /// Lanes past the last query hold left-over values, which reach no other lane.
  bool next_panel() {
    first_ += count_;
    count_ = std::min(width_, p_.queries - first_);
    seen_ = p_.key_end(first_ + count_ - 1);
    return count_ > 0;
  }

  void find_scores() {
    read(transposed(panel_), p_.query, first_, count_, p_.head_size);
    multiply<false>(scores_, key_, panel_, round_up(seen_, height), p_.head_size, scale_);
    if (p_.is_causal && first_ < seen_) panel::hide_later_keys(&scores_(first_, 0), seen_ - first_);
    if (p_.mask.data == nullptr) return;
    const Matrix<const bool> mask = p_.mask.of<const bool>(head_);
    for (int64_t lane = 0; lane < count_; ++lane) {
      for (int64_t key = 0; key < seen_; ++key)
        scores_(key, lane) = mask(first_ + lane, key) ? scores_(key, lane) : -math::infinity<C>();
    }
  }

  /// Turns the scores into weights, and finds the scores' gradient.
  void find_slopes() {
    read(dout_, p_.dout, first_, count_, p_.value_size);
    read(transposed(out_), p_.out, first_, count_, p_.value_size);
    copy_matrix(transposed(panel_), dout_, count_, p_.value_size);
    multiply<false>(slopes_, value_, panel_, round_up(seen_, height), p_.value_size);
    Each log_sums{};
    for (int64_t lane = 0; lane < count_; ++lane) log_sums[lane] = p_.log_sum_of<C>(head_, first_ + lane);
    panel::differentiate(scores_.data, slopes_.data, seen_, log_sums,
                         panel::dots(panel_.data, out_.data, p_.value_size));
    for (const Matrix<C>& matrix : {scores_, slopes_})
      std::fill(matrix.data + seen_ * width_, matrix.data + round_up(seen_, height) * width_, C{0});
  }

  /// Sets `panel_` to `factor` times the transpose of rows [keys, size] times weights [keys, panel].
  void sum_over_keys(const Matrix<C>& rows, const Matrix<C>& weights, int64_t size, C factor) const {
    const int64_t padded = round_up(size, height);
    Sums running{panel_.data, panel_totals_.data, padded * width_};
    multiply<false>(panel_, transposed(rows), weights, padded, std::min(seen_, panel::stretch), factor);
    for (int64_t key = panel::stretch; key < seen_; key += panel::stretch) {
      multiply<true>(panel_, transposed(rows_from(rows, key)), rows_from(weights, key), padded,
                     std::min(seen_ - key, panel::stretch), factor);
      running.added();
    }
    running.finish();
  }

  /// sums [keys, columns] += factor times weights [keys, panel] times rows [panel, columns].
  void add_over_panel(const Matrix<C>& sums, const Matrix<C>& weights, const Matrix<C>& panel_rows, C factor) const {
    for (int64_t column = 0; column < sums.row_stride; column += width_) {
      multiply<true, C>({sums.data + column, sums.row_stride, 1}, weights,
                        {panel_rows.data + column, panel_rows.row_stride, 1}, round_up(seen_, height), count_, factor);
    }
  }

  const Problem& p_;
  C scale_;
  int64_t width_, padded_keys_, head_columns_, value_columns_, size_ = 0;
  Matrix<C> key_{}, value_{}, dkey_{}, dvalue_{};  // [keys, size]
  Matrix<C> scores_{}, slopes_{};                  // [keys, width]
  Matrix<C> query_{}, dout_{};                     // [width, size]
  Matrix<C> panel_{}, out_{};                      // [size, width]
  Matrix<C> panel_totals_{}, key_totals_{};        // for LongSums
  Head head_{};
  int64_t first_ = 0, count_ = 0, seen_ = 0;  // the panel's queries, and the keys that any of them sees
};

template <class Body>
auto with_compute_type(const Call& call, const Body& body) {
  return call.input(0).dtype() == DType::f64 ? body.template operator()<double>() : body.template operator()<float>();
}

size_t bytes_of_worker(const Call& call, bool is_grad) {
  const Problem sizes{
      .keys = call.input(1).size(2), .head_size = call.input(1).size(3), .value_size = call.input(2).size(3)};
  return with_compute_type(call, [&]<class C>() {
    return static_cast<size_t>(std::max<int64_t>(Worker<C>(sizes, is_grad, nullptr).size(), 1)) * sizeof(C);
  });
}

template <bool IsGrad>
size_t scratch(const Call& call) {
  const Tensor& query = call.input(0);
  const int64_t worth_waking = 1 + query.numel() / grain_for(call.input(1).size(2) / 8);
  const int64_t workers = std::min({query.size(0) * query.size(1), int64_t{num_threads()}, worth_waking});
  return static_cast<size_t>(workers) * bytes_of_worker(call, IsGrad);
}

template <bool IsGrad>
void run(const Call& call) {
  const Problem p = problem_of(call);
  const size_t bytes = bytes_of_worker(call, IsGrad);
  const auto workers = static_cast<int64_t>(call.scratch_bytes() / bytes);
  const int64_t heads = p.batch * p.heads;
  with_compute_type(call, [&]<class C>() {
    parallel_for(workers, 1, [&](int64_t begin, int64_t end) {
      Worker<C> worker(p, IsGrad, call.scratch<C>() + begin * static_cast<int64_t>(bytes / sizeof(C)));
      for (int64_t i = heads * begin / workers; i < heads * end / workers; ++i)
        IsGrad ? worker.backward(p.head(i)) : worker.forward(p.head(i));
    });
  });
}

const Kernel& forward_kernel =
    add_kernel("attention", {.name = "panels", .strided = true, .scratch = scratch<false>, .run = run<false>});
const Kernel& grad_kernel =
    add_kernel("attention_grad", {.name = "panels", .strided = true, .scratch = scratch<true>, .run = run<true>});

}  // namespace
}  // namespace kiln::attention
