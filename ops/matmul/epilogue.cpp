#include <algorithm>
#include <array>

#include "kiln/detail/long_sums.h"
#include "kiln/kernel/convert.h"
#include "kiln/kernel/dtypes.h"
#include "kiln/kernel/parallel.h"
#include "matmul/products.h"

namespace kiln::detail {
namespace {

/// A relu where `sign` is c itself.
template <class T>
void clear_where_not_positive(T* c, const T* sign, int64_t count) {
  parallel_for(count, parallel_grain, [=](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const T value = c[i];
      c[i] = convert<Compute<T>>(sign[i]) <= 0 ? convert<T>(0.0F) : value;
    }
  });
}

/// A band of rows at a time, since those of a transposed gradient lie side by side.
template <class T>
void sum_rows(T* sums, const T* a, const Gemm& gemm) {
  constexpr int64_t band = 64;
  const int64_t row_stride = gemm.a.transposed ? 1 : gemm.a.leading;
  const int64_t column_stride = gemm.a.transposed ? gemm.a.leading : 1;
  const int64_t grain = 1 + parallel_grain / (band * (gemm.k + 1));
  parallel_for((gemm.m + band - 1) / band, grain, [&](int64_t begin, int64_t end) {
    for (int64_t top = begin * band; top < end * band; top += band) {
      const int64_t rows = std::min(band, gemm.m - top);
      std::array<Compute<T>, band> partial{}, totals;
      LongSums<Compute<T>> running{partial.data(), totals.data(), rows};
      for (int64_t column = 0; column < gemm.k; ++column) {
        for (int64_t i = 0; i < rows; ++i)
          partial[i] += convert<Compute<T>>(a[(top + i) * row_stride + column * column_stride]);
        running.added();
      }
      running.finish();
      for (int64_t i = 0; i < rows; ++i) sums[top + i] = convert<T>(partial[i]);
    }
  });
}

}  // namespace

void run_epilogue(const Call& call, const Gemm& gemm, Epilogue epilogue) {
  if (epilogue == Epilogue::none) return;
#ifdef KILN_WITH_CUDA
  if (call.device().is_cuda()) return run_epilogue_on_cuda(call, gemm, epilogue);
#endif
  with_floating(gemm.dtype, [&]<class T>() {
    if (epilogue == Epilogue::row_sums) return sum_rows(call.out<T>(1), call.in<T>(0), gemm);
    const T* const sign = epilogue == Epilogue::relu ? call.out<T>() : call.in<T>(2);
    clear_where_not_positive(call.out<T>(), sign, gemm.m * gemm.n);
  });
}

}  // namespace kiln::detail
