// Attention on the CPU. A thread takes whole heads, and of each a panel of queries at a time, whose scores,
// [keys, width], stay in the cache.
#include <algorithm>
#include <bit>

#include "attention/cpu_panel.h"
#include "kiln/detail/long_sums.h"

namespace kiln::attention {
namespace {

using panel::copy_matrix;
using panel::height;
using panel::multiply;
using panel::transposed;

constexpr int64_t round_up(int64_t count, int64_t step) { return ceil_div(count, step) * step; }

/// One thread's buffers, which are padded with zeros to whole vectors, and the work on them.
template <class C>
class Worker {
 public:
  /// With null `memory` it only counts.
  Worker(const Problem& p, bool is_grad, C* memory)
      : p_(p),
        scale_(static_cast<C>(p.scale)),
        kept_scale_(static_cast<C>(p.kept_scale)),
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
    slopes_ = take(padded_keys_, width_);
    panel_ = take(std::max(head_columns_, value_columns_), width_);
    if (is_grad) {
      dkey_ = take(padded_keys_, head_columns_);
      dvalue_ = take(padded_keys_, value_columns_);
      query_ = take(width_, head_columns_);
      dout_ = take(width_, value_columns_);
      out_ = take(value_columns_, width_);
    }
    if (memory != nullptr) std::fill_n(memory, size_, C{0});
    panel_totals_ = take(std::max(head_columns_, value_columns_), width_);
    if (is_grad) key_totals_ = take(padded_keys_, head_columns_ + value_columns_);
    seen_bits_ = reinterpret_cast<BitsWord*>(take(words_for(p.keys), width_).data);
    kept_bits_ = reinterpret_cast<BitsWord*>(take(words_for(p.keys), width_).data);
  }

  int64_t size() const { return size_; }

  void forward(Head head) {
    begin(head);
    while (next_panel()) {
      find_scores();
      Each factors;
      panel::LogSums<C> log_sums;
      panel::exponentiate(p_, scores_.data, seen_, factors, log_sums);
      const Matrix<C> to = p_.log_sum.of<C>(head);
      for (int64_t lane = 0; lane < count_; ++lane) {
        to(first_ + lane, 0) = log_sums.rests[lane];
        to(first_ + lane, 1) = log_sums.offsets[lane];
      }
      drop(scores_);
      sum_over_keys(in_sight(value_), scores_, p_.value_size, 1);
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
      add_over_panel(in_sight(dvalue_), scores_, dout_, kept_scale_);
      add_over_panel(in_sight(dkey_), slopes_, query_, scale_);
      sum_over_keys(in_sight(key_), slopes_, p_.head_size, scale_);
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

  void read(const Matrix<C>& to, const Heads& from, int64_t first, int64_t count, int64_t columns,
            int64_t first_column = 0) const {
    with_element(
        from, [&]<class T>() { copy_matrix(to, rows_from(from.of<T>(head_), first, first_column), count, columns); });
  }

  void write(const Heads& to, int64_t first, const Matrix<C>& from, int64_t count, int64_t columns) const {
    with_element(to, [&]<class T>() { copy_matrix(rows_from(to.of<T>(head_), first), from, count, columns); });
  }

  template <class T>
  static Matrix<T> rows_from(const Matrix<T>& matrix, int64_t first, int64_t first_column = 0) {
    return {matrix.data + first * matrix.row_stride + first_column * matrix.column_stride, matrix.row_stride,
            matrix.column_stride};
  }

  Matrix<C> in_sight(const Matrix<C>& of_keys) const { return rows_from(of_keys, skipped_); }

  /// A tensor that is absent or empty is skipped: it has no address to step from.
  template <class Body>
  static void with_element(const Heads& x, const Body& body) {
    if (!x.exists()) return;
    with_floating(x.dtype, [&]<class T>() {
      if constexpr (std::is_same_v<Compute<T>, C> || std::is_same_v<T, float>) body.template operator()<T>();
    });
  }

  void begin(Head head) {
    head_ = p_.key_head(head);
    read(key_, p_.key, 0, p_.keys, p_.head_size);
    read(value_, p_.value, 0, p_.keys, p_.value_size);
    head_ = head;
    first_ = count_ = 0;
  }

  /// Lanes past the last query hold left-over values, which reach no other lane.
  bool next_panel() {
    first_ += count_;
    count_ = std::min(width_, p_.queries - first_);
    if (count_ == 0) return false;
    const int64_t end = p_.dscores.exists() ? p_.keys : p_.key_end(first_ + count_ - 1);
    skipped_ = p_.dscores.exists() ? 0 : std::min(p_.key_begin(first_), end) / word_bits * word_bits;
    seen_ = end - skipped_;
    if (p_.mask.exists()) read_mask();
    if (p_.kept.exists()) {
      const Matrix<const BitsWord> kept = p_.kept.of<const BitsWord>(head_);
      gather_bits(kept_bits_, [&](int64_t query, int64_t key) { return kept(query, (skipped_ + key) / word_bits); });
    }
    return true;
  }

  /// Fills a panel of words with `word(query, its first key)`, and tells from which key on all bits are 0.
  template <class Word>
  int64_t gather_bits(BitsWord* to, const Word& word) const {
    int64_t end = 0;
    for (int64_t key = 0; key < seen_; key += word_bits, to += width_) {
      BitsWord any = 0;
      for (int64_t lane = 0; lane < width_; ++lane) any |= to[lane] = lane < count_ ? word(first_ + lane, key) : 0;
      if (any != 0) end = key + std::bit_width(any);
    }
    return end;
  }

  /// The last keys are left out if the mask hides them from the whole panel, so a causal mask costs what `is_causal`
  /// does.
  void read_mask() {
    const Matrix<const bool> mask = p_.mask.of<const bool>(head_);
    const int64_t end = gather_bits(seen_bits_, [&](int64_t query, int64_t key) {
      return packed(&mask(query, skipped_ + key), mask.column_stride, std::min<int64_t>(word_bits, seen_ - key));
    });
    if (std::isinf(p_.fill) && !p_.dscores.exists()) seen_ = end;
  }

  void drop(const Matrix<C>& weights) const {
    if (p_.kept.exists()) panel::keep_where(weights.data, kept_bits_, seen_, C{0});
  }

  void find_scores() {
    read(transposed(panel_), p_.query, first_, count_, p_.head_size);
    multiply<false>(scores_, in_sight(key_), panel_, round_up(seen_, height), p_.head_size, scale_);
    if (p_.mask.exists()) panel::keep_where(scores_.data, seen_bits_, seen_, static_cast<C>(p_.fill));
    if (p_.bias.exists()) {
      read(transposed(slopes_), p_.bias, first_, count_, seen_, skipped_);
      panel::add(scores_.data, slopes_.data, seen_);
    }
    panel::hide_far_keys(scores_.data, seen_, first_ - skipped_, p_.before, p_.after);
  }

  /// Turns the scores into weights after dropout, and finds the gradient of the scaled dot products.
  void find_slopes() {
    read(dout_, p_.dout, first_, count_, p_.value_size);
    read(transposed(out_), p_.out, first_, count_, p_.value_size);
    copy_matrix(transposed(panel_), dout_, count_, p_.value_size);
    multiply<false>(slopes_, in_sight(value_), panel_, round_up(seen_, height), p_.value_size, kept_scale_);
    drop(slopes_);
    panel::LogSums<C> log_sums{};
    for (int64_t lane = 0; lane < count_; ++lane) {
      log_sums.rests[lane] = p_.log_sum.read<C>(head_, first_ + lane, 0);
      log_sums.offsets[lane] = p_.log_sum.read<C>(head_, first_ + lane, 1);
    }
    panel::differentiate(scores_.data, slopes_.data, seen_, log_sums,
                         panel::dots(panel_.data, out_.data, p_.value_size));
    drop(scores_);
    write(p_.dscores, first_, transposed(slopes_), count_, p_.keys);
    if (p_.mask.exists()) panel::keep_where(slopes_.data, seen_bits_, seen_, C{0});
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
  C scale_, kept_scale_;
  int64_t width_, padded_keys_, head_columns_, value_columns_, size_ = 0;
  Matrix<C> key_{}, value_{}, dkey_{}, dvalue_{};         // [keys, size]
  Matrix<C> scores_{}, slopes_{};                         // [keys, width]; the bias passes through the second
  Matrix<C> query_{}, dout_{};                            // [width, size]
  Matrix<C> panel_{}, out_{};                             // [size, width]
  Matrix<C> panel_totals_{}, key_totals_{};               // for LongSums
  BitsWord *seen_bits_ = nullptr, *kept_bits_ = nullptr;  // [keys / 32, width]: of the mask, and of dropout
  Head head_{};
  int64_t first_ = 0, count_ = 0;   // the panel's queries
  int64_t skipped_ = 0, seen_ = 0;  // the keys before any that they see, and those from there on that have scores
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
