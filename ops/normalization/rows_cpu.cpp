// Rows are read from memory once, a group at a time; the later passes find them in the cache. Each pass takes all rows
// of the group, so that one row's sums need not wait for another's.
#include <algorithm>
#include <array>

#include "kiln/detail/cpu_rows.h"
#include "kiln/detail/long_sums.h"
#include "normalization/rows.h"

namespace kiln::normalization {
namespace {

/// The mean of term(i) for i below `size`. The partial sums are
/// emptied into an f64 often enough that a long row loses no digits.
template <class C, class Term>
C mean_of(int64_t size, const Term& term) {
  constexpr int lanes = 16;
  constexpr int64_t block = 2048;
  if (size < 4 * lanes) {  // setting up the lanes below would take longer than the sum
    C sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < size; ++i) sum += term(i);
    return sum / static_cast<C>(size);
  }
  double total = 0;
  for (int64_t i = 0; i < size;) {
    const int64_t end = std::min(i + block, size);
    std::array<C, lanes> sums = {};
    for (; i + lanes <= end; i += lanes) {
#pragma omp simd
      for (int lane = 0; lane < lanes; ++lane) sums[lane] += term(i + lane);
    }
    C rest = 0;
    for (; i < end; ++i) rest += term(i);
#pragma GCC unroll 2
    for (int half = lanes / 2; half >= 4; half /= 2) {
#pragma omp simd
      for (int lane = 0; lane < half; ++lane) sums[lane] += sums[lane + half];
    }
    total += rest + ((sums[0] + sums[2]) + (sums[1] + sums[3]));
  }
  return static_cast<C>(total / static_cast<double>(size));
}

/// A row with its statistics. Calling it gives a normalised element.
template <class T>
struct NormalRow {
  using C = Compute<T>;
  const T* x;
  C mean, rstd;

  C operator()(int64_t i) const { return (convert<C>(x[i]) - mean) * rstd; }
};

constexpr int64_t max_group = 8;
template <class Value>
using Each = std::array<Value, max_group>;

/// Calls `body(first element, rows)` for groups that cover these rows.
template <class Body>
void for_each_group(int64_t begin, int64_t end, int64_t size, const Body& body) {
  const int64_t group = std::clamp<int64_t>(2048 / std::max<int64_t>(size, 1), 1, max_group);
  for (int64_t row = begin; row < end && size > 0; row += group) body(row * size, std::min(group, end - row));
}

template <class T>
Each<NormalRow<T>> find_statistics(const T* x, const RowExtent& group, const RowAttrs& attrs) {
  using C = Compute<T>;
  Each<C> means{}, variances;
  for (int64_t r = 0; r < group.count && attrs.is_centered; ++r) {
    const T* row = x + r * group.size;
    const C first = convert<C>(row[0]);  // summed about it, so that a large mean costs no digits
    means[r] = first + mean_of<C>(group.size, [=](int64_t i) { return convert<C>(row[i]) - first; });
  }
  for (int64_t r = 0; r < group.count; ++r) {
    variances[r] = mean_of<C>(group.size, [row = x + r * group.size, mean = means[r]](int64_t i) {
      const C deviation = convert<C>(row[i]) - mean;
      return deviation * deviation;
    });
  }
  Each<NormalRow<T>> rows;
  for (int64_t r = 0; r < group.count; ++r)
    rows[r] = {x + r * group.size, means[r], inverse_deviation(variances[r], static_cast<C>(attrs.eps))};
  return rows;
}

/// Writes input `index` to `buffer` in the compute type, so that the loops need not ask what it is.
template <class T>
const Compute<T>* unpack(const Call& call, size_t index, Compute<T> if_absent, int64_t size, Compute<T>* buffer) {
  const Parameter<T> parameter(call, index);
  if (parameter.is_given() && parameter.is_wide) return static_cast<const Compute<T>*>(parameter.data);
  for (int64_t i = 0; i < size; ++i) buffer[i] = parameter.get(i, if_absent);
  return buffer;
}

size_t scratch_rows(const Call& call, int64_t rows) {
  return rows * row_extent(call).size * size_of(compute_dtype(call.input(0).dtype()));
}

template <class T>
void normalize_group(const T* x, RowExtent group, const RowAttrs& attrs, const Compute<T>* weight,
                     const Compute<T>* bias, T* y) {
  const Each<NormalRow<T>> rows = find_statistics(x, group, attrs);
  for (int64_t r = 0; r < group.count; ++r, y += group.size) {
    const NormalRow<T> normal = rows[r];
#pragma omp simd
    for (int64_t i = 0; i < group.size; ++i) y[i] = convert<T>(normal(i) * weight[i] + bias[i]);
  }
}

template <class T>
void normalize(const Call& call) {
  using C = Compute<T>;
  const RowAttrs attrs = call.attrs<RowAttrs>();
  const int64_t size = row_extent(call).size;
  const C* weight = unpack<T>(call, 1, 1, size, call.scratch<C>());
  const C* bias = unpack<T>(call, 2, 0, size, call.scratch<C>() + size);
  const T* x = call.in<T>(0);
  T* y = call.out<T>();
  parallel_for(row_extent(call).count, grain_for(4 * size), [&](int64_t begin, int64_t end) {
    for_each_group(begin, end, size, [&](int64_t start, int64_t count) {
      detail::with_vectors_for<T>([&](auto /*bytes*/) {
        normalize_group(x + start, {count, size}, attrs, weight, bias, y + start);
      });
    });
  });
}

/// Each chunk of rows has its own sums for the parameters. The cut depends on the shape alone, not on the threads.
int64_t chunk_count(const RowExtent& rows) {
  return std::clamp<int64_t>(std::min(rows.count, rows.count * rows.size / (parallel_grain / 4)), 1, 64);
}

/// Of the weight and of the bias.
constexpr int64_t kinds_of_sums = 2;

/// The rows of scratch for the totals of the chunks' sums, which follow those sums.
int64_t total_rows(const RowExtent& rows) {
  const int64_t chunks = chunk_count(rows);
  return detail::LongSums<float>::room(kinds_of_sums * chunks, ceil_div(rows.count, chunks));
}

template <class T>
void differentiate_group(const T* x, const T* dy, RowExtent group, const RowAttrs& attrs, const Compute<T>* weight,
                         T* dx, Compute<T>* sums) {
  using C = Compute<T>;
  const int64_t size = group.size;
  const Each<NormalRow<T>> rows = find_statistics(x, group, attrs);
  Each<C> levels, slopes;
  for (int64_t r = 0; r < group.count; ++r) {
    const auto grad = [weight, row = dy + r * size](int64_t i) { return convert<C>(row[i]) * weight[i]; };
    levels[r] = attrs.is_centered ? mean_of<C>(size, grad) : 0;
    slopes[r] = mean_of<C>(size, [grad, normal = rows[r]](int64_t i) { return grad(i) * normal(i); });
  }
  for (int64_t r = 0; r < group.count; ++r, dy += size, dx += size) {
    const NormalRow<T> normal = rows[r];
    const C level = levels[r], slope = slopes[r];
#pragma omp simd
    for (int64_t i = 0; i < size; ++i) {
      const C value = normal(i), upstream = convert<C>(dy[i]);
      dx[i] = convert<T>(normal.rstd * (upstream * weight[i] - level - value * slope));
      sums[i] += upstream * value;
      sums[size + i] += upstream;
    }
  }
}

template <class T>
void add_rows(const T* table, RowExtent rows, Compute<T>* sums) {
  detail::with_vectors_for<T>([=](auto /*bytes*/) {
    for (const T* row = table; row < table + rows.count * rows.size; row += rows.size) {
#pragma omp simd
      for (int64_t i = 0; i < rows.size; ++i) sums[i] += convert<Compute<T>>(row[i]);
    }
  });
}

template <class T>
void differentiate(const Call& call) {
  using C = Compute<T>;
  const RowAttrs attrs = call.attrs<RowAttrs>();
  const RowExtent rows = row_extent(call);
  const int64_t size = rows.size, chunks = chunk_count(rows), each = kinds_of_sums * size;
  const C* weight = unpack<T>(call, 1, 1, size, call.scratch<C>());
  C* sums = call.scratch<C>() + size;
  const T *x = call.in<T>(0), *dy = call.in<T>(2);
  T* dx = call.out<T>();
  parallel_for(chunks, 1, [&](int64_t begin, int64_t end) {
    for (int64_t chunk = begin; chunk < end; ++chunk) {
      C* own = sums + chunk * each;
      std::fill_n(own, each, C{0});
      detail::LongSums<C> running{own, own + (total_rows(rows) > 0 ? chunks * each : 0), each};
      const int64_t first = chunk * rows.count / chunks, last = (chunk + 1) * rows.count / chunks;
      for_each_group(first, last, size, [&](int64_t start, int64_t count) {
        detail::with_vectors_for<T>([&](auto /*bytes*/) {
          differentiate_group(x + start, dy + start, {count, size}, attrs, weight, dx + start, own);
        });
        running.added(count);
      });
      running.finish();
    }
  });
  if (!attrs.wants_parameters) return;
  add_rows(sums + each, {chunks - 1, each}, sums);
  for (int64_t kind = 0; kind < kinds_of_sums; ++kind) std::copy_n(sums + kind * size, size, call.out<C>(1 + kind));
}

size_t gradient_scratch(const Call& call) {
  const RowExtent rows = row_extent(call);
  return scratch_rows(call, 1 + kinds_of_sums * chunk_count(rows) + total_rows(rows));
}

const bool registered = add_row_kernels(
    {.name = "rows",
     .scratch = [](const Call& call) { return scratch_rows(call, 2); },
     .run = [](const Call& call) { with_floating(call.input(0).dtype(), [&]<class T>() { normalize<T>(call); }); }},
    {.name = "rows", .scratch = gradient_scratch, .run = [](const Call& call) {
       with_floating(call.input(0).dtype(), [&]<class T>() { differentiate<T>(call); });
     }});

}  // namespace
}  // namespace kiln::normalization
