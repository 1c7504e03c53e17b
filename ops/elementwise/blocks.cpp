#include <algorithm>

#include "elementwise/short_rows.h"
#include "kiln/detail/elementwise_loop.h"
#include "kiln/kernel/dtypes.h"
#include "kiln/kernel/parallel.h"

namespace kiln::detail {
namespace {

using Array = ElementwiseLoop::Array;

template <class T>
bool is_direct(const Array& array) {
  return array.dtype == dtype_of<T> && array.strides[0] == 1;
}

/// `count` elements of an operand from `offset` on: where they lie, or converted into `buffer`.
template <class T>
const T* fetch(const Array& array, int64_t offset, int64_t count, T* buffer) {
  if (array.data == nullptr) return buffer;
  if (is_direct<T>(array)) return static_cast<const T*>(array.data) + offset;
  with_dtype(array.dtype, [&]<class From>() {
    convert_run(buffer, 1, static_cast<const From*>(array.data) + offset, array.strides[0], count);
  });
  return buffer;
}

template <class T>
void run_range(const ElementwiseLoop& loop, const BlockBody& apply, bool only_copies, int64_t begin, int64_t end) {
  constexpr int64_t block = elementwise_block * sizeof(double) / sizeof(T);
  alignas(64) T buffers[max_operands + 1][block];
  for (int i = 0; i < loop.arity; ++i) {
    if (loop.in[i].data == nullptr) std::fill_n(buffers[i], std::min(block, end - begin), loop.numbers[i].as<T>());
  }
  int64_t place[max_rank] = {};
  for (int64_t dim = 0, rest = begin; rest > 0; rest /= loop.sizes[dim++]) place[dim] = rest % loop.sizes[dim];
  const auto offset_in = [&](const Array& array) {
    int64_t offset = 0;
    for (int dim = 0; dim < loop.rank; ++dim) offset += place[dim] * array.strides[dim];
    return offset;
  };

  while (begin < end) {
    const int64_t count = std::min({block, loop.sizes[0] - place[0], end - begin});
    const int64_t offset = offset_in(loop.out);
    T* const direct = is_direct<T>(loop.out) ? static_cast<T*>(loop.out.data) + offset : nullptr;
    T* const target = direct != nullptr ? direct : buffers[max_operands];
    const T* result = target;
    if (only_copies) {
      result = fetch(loop.in[0], offset_in(loop.in[0]), count, loop.in[0].data != nullptr ? target : buffers[0]);
    } else {
      const void* in[max_operands] = {};
      for (int i = 0; i < loop.arity; ++i) in[i] = fetch(loop.in[i], offset_in(loop.in[i]), count, buffers[i]);
      apply(target, in, count);
    }
    if (result != direct) {
      with_dtype(loop.out.dtype, [&]<class To>() {
        convert_run(static_cast<To*>(loop.out.data) + offset, loop.out.strides[0], result, 1, count);
      });
    }
    begin += count;
    place[0] += count;
    for (int dim = 0; dim + 1 < loop.rank && place[dim] == loop.sizes[dim]; ++dim) {
      place[dim] = 0;
      ++place[dim + 1];
    }
  }
}

/// Runs the whole loop as one block, if no operand needs a buffer, and tells whether it did.
bool run_in_place(const ElementwiseLoop& loop, BlockFunction apply) {
  const auto is_ready = [&](const Array& array) { return array.dtype == loop.compute && array.strides[0] == 1; };
  if (loop.rank != 1 || !is_ready(loop.out)) return false;
  const void* in[max_operands] = {};
  for (int i = 0; i < loop.arity; ++i) {
    if (!is_ready(loop.in[i])) return false;
    in[i] = loop.in[i].data;
  }
  apply(loop.out.data, in, loop.count);
  return true;
}

}  // namespace

void run_blocks(const ElementwiseLoop& loop, BlockFunction apply) {
  if (loop.count < parallel_grain && run_in_place(loop, apply)) return;
  run_in_buffers(loop, apply);
}

void run_in_buffers(const ElementwiseLoop& loop, const BlockBody& apply, bool only_copies) {
  if (run_short_rows(loop, apply)) return;
  const auto run = loop.compute == DType::f32   ? run_range<float>
                   : loop.compute == DType::f64 ? run_range<double>
                                                : run_range<int64_t>;
  parallel_for(loop.count, parallel_grain,
               [&](int64_t begin, int64_t end) { run(loop, apply, only_copies, begin, end); });
}

}  // namespace kiln::detail
