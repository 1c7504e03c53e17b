// A block here spans the loop's inner dimensions whole, and part of the next. So in every block an array's elements lie
// at the same offsets from the first, and those are worked out once.
#include "elementwise/short_rows.h"

#include <algorithm>
#include <numeric>

#include "kiln/kernel/dtypes.h"
#include "kiln/kernel/layout.h"
#include "kiln/kernel/parallel.h"

namespace kiln::detail {
namespace {

/// From here on, a call of the functor for each row costs less than moving the rows through a buffer.
constexpr int64_t least_long_row = 128;
/// Shorter rows move faster element by element than each as a run.
constexpr int64_t least_run = 16;

/// The dimensions below `dim` fit in a block `steps` times.
struct BlockShape {
  int dim = 0;
  int64_t inside = 1, steps = 1, count = 1;  // the elements of those dimensions; the blocks along `dim`

  explicit BlockShape(const ElementwiseLoop& loop) {
    while (dim + 1 < loop.rank && inside * loop.sizes[dim] <= elementwise_block) inside *= loop.sizes[dim++];
    steps = std::min(loop.sizes[dim], elementwise_block / inside);
    count = ceil_div(loop.sizes[dim], steps);
  }
};

/// An operand or the output, a block at a time.
template <class T>
class BlockOfRows {
 public:
  void prepare(const ElementwiseLoop& loop, const BlockShape& shape, const LoopArray& array, Scalar number) {
    array_ = &array;
    row_ = loop.sizes[0];
    size_ = shape.inside * shape.steps;
    if (array.data == nullptr) std::fill_n(buffer_, size_, number.as<T>());
    offsets_[0] = 0;
    for (int64_t dim = 0, known = 1; dim <= shape.dim; known *= loop.sizes[dim++]) {
      for (int64_t i = known; i < std::min(size_, known * loop.sizes[dim]); ++i)
        offsets_[i] = offsets_[i - known] + array.strides[dim];
    }
    is_direct_ = array.data != nullptr && array.dtype == dtype_of<T>;
    for (int64_t i = 0; i < size_; ++i) is_direct_ = is_direct_ && offsets_[i] == i;
  }

  /// Where the block that starts at this offset is, or is to be put.
  T* place(int64_t start) { return is_direct_ ? static_cast<T*>(array_->data) + start : buffer_; }

  /// A block that is the same as the last, as that of a bias is, stays in the buffer.
  const T* load(int64_t start, int64_t count) {
    if (is_direct_ || array_->data == nullptr || (start == loaded_start_ && count <= loaded_count_))
      return place(start);
    with_dtype(array_->dtype, [&]<class From>() {
      const From* const from = static_cast<const From*>(array_->data) + start;
      if (row_ < least_run) {
        for (int64_t i = 0; i < count; ++i) buffer_[i] = convert<T>(from[offsets_[i]]);
      } else {
        for (int64_t i = 0; i < count; i += row_)
          convert_run(buffer_ + i, 1, from + offsets_[i], array_->strides[0], row_);
      }
    });
    loaded_start_ = start;
    loaded_count_ = count;
    return buffer_;
  }

  void store(int64_t start, int64_t count) const {
    if (is_direct_) return;
    with_dtype(array_->dtype, [&]<class To>() {
      To* const to = static_cast<To*>(array_->data) + start;
      if (row_ < least_run) {
        for (int64_t i = 0; i < count; ++i) to[offsets_[i]] = convert<To>(buffer_[i]);
      } else {
        for (int64_t i = 0; i < count; i += row_)
          convert_run(to + offsets_[i], array_->strides[0], buffer_ + i, 1, row_);
      }
    });
  }

 private:
  alignas(64) T buffer_[elementwise_block];
  int64_t offsets_[elementwise_block];
  const LoopArray* array_ = nullptr;
  int64_t row_ = 0, size_ = 0, loaded_start_ = -1, loaded_count_ = 0;
  bool is_direct_ = false;
};

template <class T>
void run_blocks_of_rows(const ElementwiseLoop& loop, const BlockBody& apply, int64_t begin, int64_t end) {
  const BlockShape shape(loop);
  BlockOfRows<T> out, in[max_operands];
  out.prepare(loop, shape, loop.out, 0);
  for (int i = 0; i < loop.arity; ++i) in[i].prepare(loop, shape, loop.in[i], loop.numbers[i]);
  for (int64_t block = begin; block < end; ++block) {
    int64_t place[max_rank] = {};
    place[shape.dim] = block % shape.count * shape.steps;
    for (int64_t dim = shape.dim + 1, rest = block / shape.count; rest > 0; rest /= loop.sizes[dim++])
      place[dim] = rest % loop.sizes[dim];
    const auto start_in = [&](const LoopArray& array) {
      return std::inner_product(place, place + loop.rank, array.strides, int64_t{0});
    };
    const int64_t count = shape.inside * std::min(shape.steps, loop.sizes[shape.dim] - place[shape.dim]);
    const void* operands[max_operands] = {};
    for (int i = 0; i < loop.arity; ++i) operands[i] = in[i].load(start_in(loop.in[i]), count);
    apply(out.place(start_in(loop.out)), operands, count);
    out.store(start_in(loop.out), count);
  }
}

}  // namespace

bool run_short_rows(const ElementwiseLoop& loop, const BlockBody& apply) {
  if (loop.count == 0 || loop.sizes[0] >= least_long_row || loop.count < 64 * loop.sizes[0]) return false;
  const BlockShape shape(loop);
  const int64_t blocks = loop.count / (shape.inside * loop.sizes[shape.dim]) * shape.count;
  const auto run = loop.compute == DType::f32   ? run_blocks_of_rows<float>
                   : loop.compute == DType::f64 ? run_blocks_of_rows<double>
                                                : run_blocks_of_rows<int64_t>;
  parallel_for(blocks, grain_for(elementwise_block), [&](int64_t begin, int64_t end) { run(loop, apply, begin, end); });
  return true;
}

}  // namespace kiln::detail
