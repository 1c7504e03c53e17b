// The forward pass is one launch. In the gradient a thread keeps its columns from row to row, and sums dweight and
// dbias for them on the way; a second, small launch adds up those parts.
#include <algorithm>
#include <bit>

#include "kiln/detail/early_launch.cuh"
#include "normalization/row.cuh"

namespace kiln::normalization {
namespace {

template <class T, int width, bool is_held>
__global__ void __launch_bounds__(block_threads)
    normalize_kernel(const T* input, Parameter<T> weight, Parameter<T> bias, T* y, RowPlan<Compute<T>> plan) {
  using Part = Row<T, width, is_held>;
  cuda::wait_for_earlier_kernels();
  const int64_t step = int64_t{gridDim.x} * plan.rows_per_block;
  for (int64_t first = int64_t{blockIdx.x} * plan.rows_per_block; first < plan.count; first += step) {
    const Part row(plan, first + threadIdx.x / plan.lanes);
    const auto x = row.read(input);
    const auto statistics = row.statistics_of(x, row.first_of(input), plan);
    row.for_each([&](int slot, auto column) {
      const auto scale = Part::parameter_at(weight, column, 1), shift = Part::parameter_at(bias, column, 0);
      auto pack = x.at(slot, column);
#pragma unroll
      for (int i = 0; i < width; ++i) pack[i] = statistics.normalize(pack[i]) * scale[i] + shift[i];
      row.write(y, column, pack);
    });
  }
}

/// The sums for dweight, and those for dbias.
constexpr int kinds = 2;

/// A thread's sums. They end up in `parts`, [parts, kinds, size], unless that is null. For held rows they stay in
/// registers, and the block adds them up into one part. Otherwise each group of lanes has a part, and sums in it.
template <class T, int width, bool is_held>
class ParameterSums {
  using Part = Row<T, width, is_held>;
  using C = Compute<T>;
  using Pack = typename Part::Pack;

 public:
  __device__ __forceinline__ ParameterSums(C* parts, const RowPlan<C>& plan)
      : size_(plan.size), group_(static_cast<int>(threadIdx.x) / plan.lanes) {
    if (parts == nullptr) return;
    own_ = parts + (is_held ? blockIdx.x : int64_t{blockIdx.x} * plan.rows_per_block + group_) * kinds * size_;
    any_row(plan).for_each([&](int /*slot*/, auto column) {
      for (int which = 0; !is_held && which < kinds; ++which) cuda::store(in_memory(which, column), Pack{});
    });
  }

  __device__ __forceinline__ void add(int which, int slot, typename Part::Column column, const Pack& terms) {
    if constexpr (is_held) {
#pragma unroll
      for (int i = 0; i < width; ++i) held_[which][slot][i] += terms[i];
    } else if (own_ != nullptr) {
      Pack sums = cuda::load<width>(in_memory(which, column));
#pragma unroll
      for (int i = 0; i < width; ++i) sums[i] += terms[i];
      cuda::store(in_memory(which, column), sums);
    }
  }

  /// The whole block must call it.
  __device__ __forceinline__ void finish(const RowPlan<C>& plan) const {
    if constexpr (is_held) {
      if (own_ == nullptr) return;
#pragma unroll
      for (int which = 0; which < kinds; ++which) {
        __syncthreads();
        any_row(plan).for_each(
            [&](int slot, int column) { cuda::store(in_memory(which, column), held_[which][slot]); });
        add_up_table(which, plan);
      }
    }
  }

 private:
  /// The thread's columns, even if there are no rows.
  __device__ __forceinline__ static Part any_row(const RowPlan<C>& plan) { return Part(plan, -1); }

  /// [rows_per_block, size], for one kind at a time.
  __device__ __forceinline__ static C* table() {
    __shared__ alignas(16) C values[block_threads * Part::slots * width];
    return values;
  }

  __device__ __forceinline__ C* in_memory(int which, typename Part::Column column) const {
    if constexpr (is_held) {
      return table() + group_ * static_cast<int>(size_) + column;
    } else {
      return own_ + which * size_ + column;
    }
  }

  __device__ __forceinline__ void add_up_table(int which, const RowPlan<C>& plan) const {
    const int size = static_cast<int>(size_);
    __syncthreads();
    for (int column = static_cast<int>(threadIdx.x); column < size; column += block_threads) {
      C sum = 0;
      for (int row = 0; row < plan.rows_per_block; ++row) sum += table()[row * size + column];
      own_[which * size + column] = sum;
    }
  }

  int64_t size_;
  int group_;
  C* own_ = nullptr;
  Pack held_[kinds][Part::slots] = {};
};

template <class T, int width, bool is_held>
__global__ void __launch_bounds__(block_threads)
    differentiate_kernel(const T* input, Parameter<T> weight, const T* upstream, T* dx, Compute<T>* parts,
                         RowPlan<Compute<T>> plan) {
  using Part = Row<T, width, is_held>;
  using C = Compute<T>;
  cuda::wait_for_earlier_kernels();
  ParameterSums<T, width, is_held> parameter_sums(parts, plan);
  const int64_t step = int64_t{gridDim.x} * plan.rows_per_block;
  const int group = static_cast<int>(threadIdx.x) / plan.lanes;
  for (int64_t first = int64_t{blockIdx.x} * plan.rows_per_block; first < plan.count; first += step) {
    const Part row(plan, first + group);
    const auto x = row.read(input);
    const auto dy = row.read(upstream);
    if constexpr (is_held) {  // the sums' registers leave too few warps to keep memory busy
      const Part next(plan, first + step + group);
      next.prefetch(input);
      next.prefetch(upstream);
    }
    const auto statistics = row.statistics_of(x, row.first_of(input), plan);

    SumPair<C> sums{};
    row.for_each([&](int slot, auto column) {
      const auto scale = Part::parameter_at(weight, column, 1), grad = dy.at(slot, column);
      auto products = x.at(slot, column);
#pragma unroll
      for (int i = 0; i < width; ++i) {
        products[i] = grad[i] * statistics.normalize(products[i]);
        sums = sums + SumPair<C>{grad[i] * scale[i], products[i] * scale[i]};
      }
      parameter_sums.add(0, slot, column, products);
      parameter_sums.add(1, slot, column, grad);
    });
    sums = row.across_lanes(sums);

    const C level = plan.is_centered ? sums.plain * plan.share : 0, slope = sums.weighted * plan.share;
    row.for_each([&](int slot, auto column) {
      const auto scale = Part::parameter_at(weight, column, 1), grad = dy.at(slot, column);
      auto pack = x.at(slot, column);
#pragma unroll
      for (int i = 0; i < width; ++i)
        pack[i] = statistics.rstd * (grad[i] * scale[i] - level - statistics.normalize(pack[i]) * slope);
      row.write(dx, column, pack);
    });
  }
  parameter_sums.finish(plan);
}

constexpr int columns_per_block = 8;

/// The grid's y is the kind of sum.
template <class C>
__global__ void __launch_bounds__(block_threads)
    add_parts_kernel(const C* parts, int count, int64_t size, C* dweight, C* dbias) {
  cuda::wait_for_earlier_kernels();
  const int64_t first = int64_t{blockIdx.x} * columns_per_block;
  const C sum = sum_columns(count, columns_per_block, [=](int part, int column) {
    return first + column < size ? parts[(int64_t{part} * gridDim.y + blockIdx.y) * size + first + column] : C{0};
  });
  if (threadIdx.x >= columns_per_block || first + threadIdx.x >= size) return;
  (blockIdx.y == 0 ? dweight : dbias)[first + threadIdx.x] = sum;
}

template <class T>
class RowLaunch {
  using C = Compute<T>;
  static constexpr int pack = cuda::pack_size<T>;

 public:
  explicit RowLaunch(const Call& call) : call_(call), rows_(row_extent(call)), attrs_(call.attrs<RowAttrs>()) {
    const auto is_wide = [](const Tensor& tensor) { return !tensor.defined() || is_aligned(tensor, 16); };
    is_packed_ = rows_.size % pack == 0 && std::ranges::all_of(call.inputs(), is_wide) &&
                 std::ranges::all_of(call.outputs(), is_wide);
    const int64_t packs = is_packed_ ? rows_.size / pack : rows_.size;
    const int64_t needed = ceil_div(packs, held_packs<T>);
    is_held_ = is_packed_ && needed <= block_threads;
    lanes_ = static_cast<int>(std::bit_ceil<uint64_t>(std::min<int64_t>(needed, block_threads)));
    // Few rows are spread thinner, so that more multiprocessors take part.
    const int64_t enough_threads = int64_t{cuda::multiprocessors(call)} * block_threads / 2;
    while (lanes_ < std::min<int64_t>(packs, cuda::warp_size) && rows_.count * lanes_ < enough_threads) lanes_ *= 2;
  }

  void normalize() const {
    const int threads = std::max(lanes_, 128);
    const auto kernel = !is_packed_ ? normalize_kernel<T, 1, false>
                        : !is_held_ ? normalize_kernel<T, pack, false>
                                    : normalize_kernel<T, pack, true>;
    cuda::launch_early(call_, kernel, {cuda::blocks_for(rows_.count, threads / lanes_), static_cast<unsigned>(threads)},
                       call_.in<T>(0), Parameter<T>(call_, 1), Parameter<T>(call_, 2), call_.out<T>(), plan(threads));
  }

  size_t gradient_scratch() const {
    return !attrs_.wants_parameters ? 0 : size_t{kinds} * part_count() * rows_.size * sizeof(C);
  }

  void differentiate() const {
    const auto kernel = !is_packed_ ? differentiate_kernel<T, 1, false>
                        : !is_held_ ? differentiate_kernel<T, pack, false>
                                    : differentiate_kernel<T, pack, true>;
    C* parts = attrs_.wants_parameters ? call_.scratch<C>() : nullptr;
    cuda::launch_early(call_, kernel, {gradient_blocks(), block_threads}, call_.in<T>(0), Parameter<T>(call_, 1),
                       call_.in<T>(2), call_.out<T>(), parts, plan(block_threads));
    if (parts == nullptr) return;
    const dim3 blocks(cuda::blocks_for(rows_.size, columns_per_block), kinds);
    cuda::launch_early(call_, add_parts_kernel<C>, {blocks, block_threads}, parts, part_count(), rows_.size,
                       call_.out<C>(1), call_.out<C>(2));
  }

 private:
  RowPlan<C> plan(int threads) const {
    const auto share = static_cast<C>(1 / static_cast<double>(rows_.size));
    return {rows_.count, rows_.size, lanes_, threads / lanes_, static_cast<C>(attrs_.eps), share, attrs_.is_centered};
  }

  /// No more than run at once, since each leaves parts to add.
  unsigned gradient_blocks() const {
    const unsigned resident = cuda::multiprocessors(call_) * (is_held_ ? 1 : 2);
    return std::min(cuda::blocks_for(rows_.count, block_threads / lanes_), resident);
  }

  int part_count() const { return static_cast<int>(gradient_blocks()) * (is_held_ ? 1 : block_threads / lanes_); }

  const Call& call_;
  RowExtent rows_;
  RowAttrs attrs_;
  bool is_packed_, is_held_;
  int lanes_;
};

template <class Body>
auto with_launch(const Call& call, const Body& body) {
  return with_floating(call.input(0).dtype(), [&]<class T>() { return body(RowLaunch<T>(call)); });
}

void run_forward(const Call& call) {
  with_launch(call, [](const auto& launch) { launch.normalize(); });
}

size_t gradient_scratch(const Call& call) {
  return with_launch(call, [](const auto& launch) { return launch.gradient_scratch(); });
}

void run_gradient(const Call& call) {
  with_launch(call, [](const auto& launch) { launch.differentiate(); });
}

const bool registered = add_row_kernels(
    {.name = "rows", .device = DeviceType::cuda, .run = run_forward, .may_overlap = true}, {.name = "rows",
                                                                                            .device = DeviceType::cuda,
                                                                                            .scratch = gradient_scratch,
                                                                                            .run = run_gradient,
                                                                                            .may_overlap = true});

}  // namespace
}  // namespace kiln::normalization
