// A thread writes an element unless a later entry of its line names the same place. In a short line it looks for one.
// For long lines, two launches first leave in scratch memory the number of the last entry that names each place. They
// touch only those places, and take an expanded index once.
#include "index/gather.h"

namespace kiln::detail {
namespace {

constexpr int scatter_threads = 256;
constexpr int64_t longest_searched_line = 16;

/// The marks are laid out as x, with one line for all that share a line of an expanded index.
Shape shape_of_marks(const Call& call) {
  const auto& attrs = call.attrs<SelectAttrs>();
  Shape shape = distinct_shape(call.input(1), attrs.dim);
  shape[attrs.dim] = attrs.size;
  return shape;
}

using Mark = unsigned long long;  // as atomicMax takes it

struct ScatterWalk {
  DeviceLoop<int64_t, 4> loop;  ///< The operands of `scatter_loop`, and then the lines of the marks.
  IndexReader index;
  int64_t count, index_stride, out_stride, mark_stride;
  cuda::Divider by_inner, by_count;
  Mark* marks;

  ScatterWalk(const Call& call, const Shape& shape)
      : index(call, 1, call.attrs<SelectAttrs>().size), marks(call.scratch<Mark>()) {
    const int dim = call.attrs<SelectAttrs>().dim;
    const Shape marked = shape_of_marks(call);
    const Tensor all_marks = restrided(call.output(), marked, contiguous_strides(marked));
    loop = device_loop<int64_t, 4>(
        scatter_loop(call, shape, lines_of(all_marks, dim, distinct_shape(call.input(1), dim))), 1);
    count = shape[dim];
    index_stride = call.input(1).stride(dim);
    out_stride = call.output().stride(dim);
    mark_stride = all_marks.stride(dim);
    by_inner = cuda::Divider(around_dim(shape, dim).inner);
    by_count = cuda::Divider(count);
  }

  cuda::LaunchShape shape() const { return {cuda::blocks_for(loop.steps, scatter_threads), scatter_threads}; }

  /// Calls body(offsets, entry, row) for this thread's element, if it has one and its index is in range.
  template <class Body>
  __device__ __forceinline__ void visit(Body body) const {
    const int64_t i = cuda::thread_index();
    if (i >= loop.steps) return;
    int64_t offsets[5];
    loop.locate(i, offsets);
    const int64_t row = index.checked(i, offsets[0]);
    if (row < index.size) body(offsets, by_count(by_inner(i).quotient).remainder, row);
  }
};

__global__ void __launch_bounds__(scatter_threads) mark_kernel(const __grid_constant__ ScatterWalk walk, bool clears) {
  walk.visit([&](const int64_t* offsets, int64_t entry, int64_t row) {
    Mark* mark = walk.marks + offsets[3] + row * walk.mark_stride;
    if (clears) {
      *mark = 0;
    } else {
      atomicMax(mark, static_cast<Mark>(entry));
    }
  });
}

template <class Bits>
__global__ void __launch_bounds__(scatter_threads) scatter_kernel(const __grid_constant__ ScatterWalk walk) {
  walk.visit([&](const int64_t* offsets, int64_t entry, int64_t row) {
    if (walk.marks != nullptr && walk.marks[offsets[3] + row * walk.mark_stride] != static_cast<Mark>(entry)) return;
    for (int64_t later = 1; walk.marks == nullptr && entry + later < walk.count; ++later) {
      if (walk.index[offsets[0] + later * walk.index_stride] == row) return;
    }
    static_cast<Bits*>(walk.loop.arrays[1].data)[offsets[1] + row * walk.out_stride] =
        static_cast<const Bits*>(walk.loop.arrays[2].data)[offsets[2]];
  });
}

size_t bytes_of_marks(const Call& call) {
  const bool is_short = call.input(1).size(call.attrs<SelectAttrs>().dim) <= longest_searched_line;
  return is_short ? 0 : shape_of_marks(call).numel() * sizeof(Mark);
}

void scatter_last_entries(const Call& call) {
  const Tensor& index = call.input(1);
  start_from_input(call);
  if (index.numel() == 0) return;
  if (call.scratch_bytes() > 0) {
    const ScatterWalk distinct(call, distinct_shape(index, call.attrs<SelectAttrs>().dim));
    for (const bool clears : {true, false}) cuda::launch(call, mark_kernel, distinct.shape(), distinct, clears);
  }
  const ScatterWalk walk(call, index.shape());
  with_bits(call.output().dtype(), [&]<class Bits>() { cuda::launch(call, scatter_kernel<Bits>, walk.shape(), walk); });
}

const Kernel& scatter_cuda = add_kernel("scatter", {.name = "last_entries",
                                                    .device = DeviceType::cuda,
                                                    .strided = true,
                                                    .scratch = bytes_of_marks,
                                                    .run = scatter_last_entries,
                                                    .may_overlap = true,
                                                    .may_fuse = true});

}  // namespace
}  // namespace kiln::detail
