#include <algorithm>
#include <array>

#include "kiln/detail/independent_iterations.h"
#include "positional_encoding/positional_encoding.h"

namespace kiln::encoding {
namespace {

/// The sines and cosines of `size` pairs of one row, from pair `start`. They are computed apart from the layout and
/// the dtype, in a loop plain enough to vectorise.
template <class C>
struct Batch {
  static constexpr int64_t capacity = 256;

  int64_t start, size;
  const Wave<C>* waves;
  std::array<C, capacity> sin, cos;

  [[gnu::noinline]] void evaluate(typename Wave<C>::Position position) {
    const Wave<C>* from = waves;
    KILN_INDEPENDENT_ITERATIONS
    for (int64_t i = 0; i < size; ++i) {
      const SinCos<C> pair = from[i].at(position);
      sin[i] = pair.sin;
      cos[i] = pair.cos;
    }
  }
};

/// Calls `body(row, for_each_batch)` for each row, where `for_each_batch(use)` hands that row's batches to `use`.
template <class C, class Body>
void for_each_row(const Call& call, const Columns& columns, const Body& body) {
  const PerRow positions(call.input(0));
  auto* waves = call.scratch<Wave<C>>();
  for (int64_t k = 0; k < columns.pairs; ++k) waves[k] = Wave<C>(columns.frequency(k));
  parallel_for(positions.count(), grain_for(4 * columns.dim), [&](int64_t begin, int64_t end) {
    Batch<C> batch{};
    for (int64_t row = begin; row < end; ++row) {
      body(row, [&](const auto& use) {
        for (batch.start = 0; batch.start < columns.pairs; batch.start += batch.capacity) {
          batch.size = std::min(batch.capacity, columns.pairs - batch.start);
          batch.waves = waves + batch.start;
          batch.evaluate(typename Wave<C>::Position(positions.get(row)));
          use(batch);
        }
      });
    }
  });
}

template <class T, class C>
void store(T* row, const Columns& columns, const Batch<C>& batch) {
  const SinCos<const C*> values{batch.sin.data(), batch.cos.data()};
  const C* first = columns.first_of(values);
  const C* second = columns.second_of(values);
  T* to = row + columns.first(batch.start);
  if (columns.is_interleaved) {
    for (int64_t i = 0; i < batch.size; ++i) {
      to[2 * i] = convert<T>(first[i]);
      to[2 * i + 1] = convert<T>(second[i]);
    }
  } else {
    std::transform(first, first + batch.size, to, [](C value) { return convert<T>(value); });
    std::transform(second, second + batch.size, to + columns.pairs, [](C value) { return convert<T>(value); });
  }
}

/// The batch's part of a position's gradient. `step` is the distance between neighbouring pairs.
template <int step, class T, class C>
C gradient(const T* row, const Columns& columns, const Batch<C>& batch) {
  const SinCos<const T*> dy = columns.named(row + columns.first(batch.start), row + columns.second(batch.start));
  C total = 0;
#pragma omp simd reduction(+ : total)
  for (int64_t i = 0; i < batch.size; ++i) {
    total += position_gradient(batch.waves[i].frequency(), batch.sin[i], batch.cos[i], convert<C>(dy.sin[i * step]),
                               convert<C>(dy.cos[i * step]));
  }
  return total;
}

}  // namespace

size_t cpu_scratch(const Call& call) {
  static_assert(sizeof(Wave<float>) == sizeof(Wave<double>));
  return call.attrs<Attributes>().dim / 2 * sizeof(Wave<double>);
}

void run_on_cpu(const Call& call) {
  const Columns columns(call.attrs<Attributes>());
  with_floating(call.output().dtype(), [&]<class T>() {
    T* table = call.out<T>();
    for_each_row<Compute<T>>(call, columns, [&](int64_t row, const auto& for_each_batch) {
      T* to = table + row * columns.dim;
      for_each_batch([&](const auto& batch) { store(to, columns, batch); });
      if (columns.dim % 2 != 0) to[columns.dim - 1] = T{};
    });
  });
}

void run_grad_on_cpu(const Call& call) {
  const Columns columns(call.attrs<Attributes>());
  const PerRow gradients(call.output());
  with_floating(call.input(1).dtype(), [&]<class T>() {
    const T* upstream = call.in<T>(1);
    for_each_row<Compute<T>>(call, columns, [&](int64_t row, const auto& for_each_batch) {
      const T* dy = upstream + row * columns.dim;
      double total = 0;
      for_each_batch([&](const auto& batch) {
        total += columns.is_interleaved ? gradient<2>(dy, columns, batch) : gradient<1>(dy, columns, batch);
      });
      gradients.set(row, total);
    });
  });
}

}  // namespace kiln::encoding
