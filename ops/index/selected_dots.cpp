// Dot products of selected rows, as in the scores of a graph's edges and the gradient of their weights. Only `compile`
// calls it, after the tape has done its work, so it needs no backward rule.
#include "index/selected_dots.h"

#include "kiln/detail/cpu_rows.h"
#include "kiln/kernel.h"

namespace kiln::detail {
namespace {

void infer_selected_dots(Call& call) {
  const Tensor &a = call.input(0), &b = call.input(2);
  require(a.rank() == 3 && b.rank() == 3 && a.shape().slice(1, 3) == b.shape().slice(1, 3) && a.dtype() == b.dtype(),
          "needs two tables [rows, heads, size] but got ", a.dtype(), ' ', a.shape(), " and ", b.dtype(), ' ',
          b.shape());
  const auto entries_of = [&](size_t table) {
    if (!call.has_input(table + 1)) return call.input(table).size(0);
    require_index_dtype(call.input(table + 1));
    return call.input(table + 1).numel();
  };
  require(entries_of(0) == entries_of(2), "selects ", entries_of(0), " rows of one table but ", entries_of(2),
          " of the other");
  call.add_output({entries_of(0), a.size(1)}, a.dtype());
}

template <class T>
void write_selected_dots(const SelectedDots<T> dots, int64_t begin, int64_t end) {
  using C = Compute<T>;
  constexpr int64_t chunk = 1024;  // of terms that are summed in the compute type
  for (int64_t entry = begin; entry < end; ++entry) {
    for (int64_t head = 0; head < dots.heads; ++head) {
      const T *a = dots.vector_of(0, entry, head), *b = dots.vector_of(1, entry, head);
      double total = 0;
      for (int64_t first = 0; first < dots.size; first += chunk) {
        const int64_t last = std::min(first + chunk, dots.size);
        C part = 0;
#pragma omp simd reduction(+ : part)
        for (int64_t i = first; i < last; ++i) part += convert<C>(a[i]) * convert<C>(b[i]);
        total += part;
      }
      dots.out[entry * dots.heads + head] = convert<T>(total);
    }
  }
}

void run_selected_dots(const Call& call) {
  with_floating(call.output().dtype(), [&]<class T>() {
    const SelectedDots<T> dots(call);
    parallel_for(call.output().size(0), grain_for(dots.heads * (dots.size + 8)), [&](int64_t begin, int64_t end) {
      with_vectors_for<T>([&](auto /*bytes*/) { write_selected_dots(dots, begin, end); });
    });
  });
}

const Op& selected_dots_op = define_op({
    .name = "selected_dots",
    .infer = infer_selected_dots,
    .kernels = {{.name = "rows", .run = run_selected_dots}},
    .samples = []() -> std::vector<Sample> {
      const auto table = [](const Shape& shape) { return randn(shape, {DType::f64}); };
      return {{{table({4, 2, 24}), randint(0, 4, {7}), table({3, 2, 24}), randint(0, 3, {7}, {DType::i32})}},
              {{table({5, 1, 131}), {}, table({2, 1, 131}), randint(0, 2, {5})}}};
    },
    .reference = [](const TensorList& inputs, const Attrs& /*attrs*/) -> TensorList {
      const auto rows = [&](size_t i) {
        return inputs[i + 1].defined() ? index_select(inputs[i], 0, inputs[i + 1]) : inputs[i];
      };
      return {sum(rows(0) * rows(2), 2)};
    },
});

}  // namespace
}  // namespace kiln::detail
