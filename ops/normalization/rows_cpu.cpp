// Each row is read from memory once; the later passes over it find it in the cache. A fused op's `Extras` are
// passes of their own.
#include <algorithm>
#include <array>

#include "normalization/rows.h"

namespace kiln::normalization {
namespace {

/// The mean of term(i) for i below `size`. Several vectors of partial sums hide an addition's latency, and they are
/// emptied into an f64 often enough that a long row loses no digits.
template <class C, class Term>
C mean_of(int64_t size, const Term& term) {
  constexpr int lanes = 32;
  constexpr int64_t block = 4096;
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
    std::array<C, 8> folded;
    for (int lane = 0; lane < 8; ++lane)
      folded[lane] = sums[lane] + sums[lane + 8] + (sums[lane + 16] + sums[lane + 24]);
    for (int lane = 0; lane < 4; ++lane) rest += folded[lane] + folded[lane + 4];
    total += rest;
  }
  return static_cast<C>(total / static_cast<double>(size));
}

/// A row with its statistics. Calling it gives a normalised element.
template <class T>
struct NormalRow {
  using C = Compute<T>;
  const T* x;
  C mean = 0, rstd = 1;

  NormalRow(const T* row, int64_t size, const RowAttrs& attrs) : x(row) {
    if (attrs.is_centered) {  // summed about the first element, so that a large mean costs no digits
      const C first = convert<C>(row[0]);
      mean = first + mean_of<C>(size, [&](int64_t i) { return convert<C>(row[i]) - first; });
    }
    const C variance = mean_of<C>(size, [row, center = mean](int64_t i) {
      const C deviation = convert<C>(row[i]) - center;
      return deviation * deviation;
    });
    rstd = inverse_deviation(variance, static_cast<C>(attrs.eps));
  }

  C operator()(int64_t i) const { return (convert<C>(x[i]) - mean) * rstd; }
};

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

/// Scratch memory after `rows` rows, for a tensor like x that the call does not have.
size_t scratch_with_stand_in(const Call& call, int64_t rows, bool is_needed) {
  return scratch_rows(call, rows) + (is_needed ? call.input(0).nbytes() : 0);
}

template <class T>
T* stand_in(const Call& call) {
  return reinterpret_cast<T*>(call.scratch() + call.scratch_bytes() - call.input(0).nbytes());
}

template <class From, class To>
void convert_all(const From* from, To* to, int64_t count) {
  parallel_for(count, parallel_grain, [=](int64_t begin, int64_t end) {
    std::transform(from + begin, from + end, to + begin, [](From value) { return convert<To>(value); });
  });
}

template <class T>
void read_all(const Tensor& from, T* to) {
  with_floating(from.dtype(), [&]<class From>() { convert_all<From, T>(from.data<From>(), to, from.numel()); });
}

template <class T>
void write_cast(const Call& call, const T* from) {
  if (!call.attrs<RowAttrs>().cast) return;
  const Tensor& to = call.outputs().back();
  with_floating(to.dtype(), [&]<class To>() { convert_all<T, To>(from, to.data<To>(), to.numel()); });
}

template <class T>
void add_to(T* sum, const T* addend, int64_t count) {
  using C = Compute<T>;
  parallel_for(count, parallel_grain, [=](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) sum[i] = convert<T>(convert<C>(sum[i]) + convert<C>(addend[i]));
  });
}

template <class T>
void normalize(const Call& call) {
  using C = Compute<T>;
  const RowAttrs attrs = call.attrs<RowAttrs>();
  const int64_t size = row_extent(call).size;
  const C* weight = unpack<T>(call, 1, 1, size, call.scratch<C>());
  const C* bias = unpack<T>(call, 2, 0, size, call.scratch<C>() + size);
  const T* x = call.in<T>(0);
  const ForwardOutputs<T> out(call);
  T* y = attrs.wants_y ? out.y : stand_in<T>(call);
  if (out.sum != nullptr) {
    read_all(call.input(3), out.sum);
    add_to(out.sum, x, call.input(0).numel());
    x = out.sum;
  }
  parallel_for(row_extent(call).count, grain_for(2 * size), [=](int64_t begin, int64_t end) {
    for (int64_t start = begin * size; start < end * size; start += size) {
      const NormalRow<T> normal(x + start, size, attrs);
#pragma omp simd
      for (int64_t i = 0; i < size; ++i) y[start + i] = convert<T>(normal(i) * weight[i] + bias[i]);
    }
  });
  write_cast(call, y);
}

/// Each chunk of rows has its own sums for the parameters. The cut depends on the shape alone, not on the threads.
int64_t chunk_count(const RowExtent& rows) {
  return std::clamp<int64_t>(std::min(rows.count, rows.count * rows.size / (parallel_grain / 4)), 1, 64);
}

template <class T>
void differentiate_row(const NormalRow<T> normal, const T* dy, const Compute<T>* weight, int64_t size, bool is_centered,
                       T* dx, Compute<T>* sums) {
  using C = Compute<T>;
  const auto grad = [=](int64_t i) { return convert<C>(dy[i]) * weight[i]; };
  const C level = is_centered ? mean_of<C>(size, grad) : 0;
  const C slope = mean_of<C>(size, [=](int64_t i) { return grad(i) * normal(i); });
#pragma omp simd
  for (int64_t i = 0; i < size; ++i) {
    const C value = normal(i), upstream = convert<C>(dy[i]);
    dx[i] = convert<T>(normal.rstd * (upstream * weight[i] - level - value * slope));
    sums[i] += upstream * value;
    sums[size + i] += upstream;
  }
}

template <class T>
void sum_columns(const T* table, const RowExtent& rows, Compute<T>* sums) {
  parallel_for(rows.size, std::max<int64_t>(64, grain_for(rows.count)), [=](int64_t begin, int64_t end) {
    std::fill(sums + begin, sums + end, 0);
    for (const T* row = table; row < table + rows.count * rows.size; row += rows.size) {
      for (int64_t i = begin; i < end; ++i) sums[i] += convert<Compute<T>>(row[i]);
    }
  });
}

template <class T>
void differentiate(const Call& call) {
  using C = Compute<T>;
  const RowAttrs attrs = call.attrs<RowAttrs>();
  const RowExtent rows = row_extent(call);
  const int64_t size = rows.size, chunks = chunk_count(rows);
  const C* weight = unpack<T>(call, 1, 1, size, call.scratch<C>());
  C* sums = call.scratch<C>() + size;
  const bool converts = call.input(2).dtype() != dtype_of<T>;
  if (converts) read_all(call.input(2), stand_in<T>(call));
  const T *x = call.in<T>(0), *dy = converts ? stand_in<T>(call) : call.in<T>(2);
  T* dx = call.out<T>();
  parallel_for(chunks, 1, [=](int64_t begin, int64_t end) {
    for (int64_t chunk = begin; chunk < end; ++chunk) {
      C* own = sums + chunk * 2 * size;
      std::fill_n(own, 2 * size, C{0});
      for (int64_t row = chunk * rows.count / chunks; row < (chunk + 1) * rows.count / chunks; ++row) {
        const int64_t start = row * size;
        differentiate_row<T>({x + start, size, attrs}, dy + start, weight, size, attrs.is_centered, dx + start, own);
      }
    }
  });
  if (call.has_input(3)) add_to(dx, call.in<T>(3), call.input(0).numel());
  write_cast(call, dx);
  if (!attrs.wants_parameters) return;
  for (int64_t chunk = 1; chunk < chunks; ++chunk) {
    for (int64_t i = 0; i < 2 * size; ++i) sums[i] += sums[chunk * 2 * size + i];
  }
  std::copy_n(sums, size, call.out<C>(1));
  std::copy_n(sums + size, size, call.out<C>(2));
  if (attrs.sums_columns) sum_columns(dx, rows, call.out<C>(3));
}

size_t gradient_scratch(const Call& call) {
  return scratch_with_stand_in(call, 1 + 2 * chunk_count(row_extent(call)),
                               call.input(2).dtype() != call.input(0).dtype());
}

const bool registered = add_row_kernels(
    {.name = "rows",
     .scratch = [](const Call& call) { return scratch_with_stand_in(call, 2, !call.attrs<RowAttrs>().wants_y); },
     .run = [](const Call& call) { with_floating(call.input(0).dtype(), [&]<class T>() { normalize<T>(call); }); }},
    {.name = "rows", .scratch = gradient_scratch, .run = [](const Call& call) {
       with_floating(call.input(0).dtype(), [&]<class T>() { differentiate<T>(call); });
     }});

}  // namespace
}  // namespace kiln::normalization
