// A team of up to 32 threads writes a tile of one row: each thread keeps a pack of columns, and adds the row's entries
// in their order. That needs no atomics, and writes the output once.
//
// A row with very many entries, such as a padding token's, would keep its team long after all others are done. So the
// sorted entries are also cut into pieces of one length, and a row with more entries than that is crowded: it holds the
// start of a piece or of several. A whole block adds up each such piece's part of the row, and the last block to finish
// adds those sums in order.
#include "index/index_add.h"
#include "kiln/detail/early_launch.cuh"

namespace kiln::detail {
namespace {

constexpr int add_threads = 256, add_warps = add_threads / cuda::warp_size;

struct AddPlan {
  int width;         ///< Elements in a pack.
  int lanes, teams;  ///< Threads in a team, and teams in a block.
  int64_t tiles;     ///< In a row.
  int64_t units;     ///< A team's work: [outer, rows, tiles].
  int64_t piece, pieces;
  int64_t jobs;  ///< A block's work: [outer, pieces, tiles]. Each has a ticket, and room for its sums.
  cuda::Divider by_tiles, by_rows, by_pieces, by_head_size;

  explicit AddPlan(const Call& call) {
    const IndexAddExtent extent(call);
    const DType dtype = call.output().dtype();
    const auto is_wide = [&](size_t i) { return !call.has_input(i) || is_aligned(call.input(i), 16); };
    width = compute_dtype(dtype) == DType::f32 ? static_cast<int>(16 / size_of(dtype)) : 1;
    if (extent.head_size % width != 0 || !is_wide(IndexAddInput::source) || !is_wide(IndexAddInput::base) ||
        !is_aligned(call.output(), 16))
      width = 1;
    lanes = static_cast<int>(std::bit_ceil<uint64_t>(std::min<int64_t>(extent.inner / width, cuda::warp_size)));
    teams = add_threads / lanes;
    tiles = ceil_div(extent.inner / width, lanes);
    units = extent.outer * extent.sorted.rows * tiles;

    // Pieces are as short as they can be without needing more blocks than the rows do, or than fill a large GPU.
    const int64_t entries = extent.sorted.entries, columns = extent.outer * tiles;
    const int64_t most_jobs =
        std::clamp<int64_t>(std::max(units / teams, entries * columns / 256), 1024, Call::ticket_count);
    piece = std::max<int64_t>(ceil_div(entries, std::max<int64_t>(most_jobs / columns, 1)), 32);
    pieces = piece < entries ? ceil_div(entries, piece) : 0;
    jobs = pieces * columns;
    by_tiles = cuda::Divider(tiles);
    by_rows = cuda::Divider(extent.sorted.rows);
    by_pieces = cuda::Divider(pieces);
    by_head_size = cuda::Divider(extent.head_size);
  }
};

/// One thread's pack of columns in a tile.
template <class T, int Width>
class TileSum {
 public:
  using Totals = cuda::Pack<Compute<T>, Width>;

  __device__ __forceinline__ TileSum(const IndexAdd<T>& call, const AddPlan& plan, int64_t outer, int64_t tile)
      : call_(call), plan_(plan), outer_(outer), column_((tile * plan.lanes + lane()) * Width) {}

  /// Adds the entries at `first`, `first + step` and so on, before `end`.
  __device__ __forceinline__ void add_entries(int64_t first, int64_t end, int step) {
    if (column_ >= call_.inner) return;
    constexpr int in_flight = 4;
    const T* source = call_.source + outer_ * call_.source_rows * call_.inner + column_;
    const int64_t head = plan_.by_head_size(column_).quotient;
#pragma unroll 1
    for (; first < end; first += in_flight * step) {
      // Past the end the last entry is read again, so that no branch stands between the loads.
      int64_t entries[in_flight], rows[in_flight];
      Compute<T> factors[in_flight];
      cuda::Pack<T, Width> packs[in_flight] = {};
#pragma unroll
      for (int i = 0; i < in_flight; ++i) rows[i] = entries[i] = call_.sorted.entry_at(min(first + i * step, end - 1));
#pragma unroll
      for (int i = 0; i < in_flight; ++i) factors[i] = call_.factor_of(entries[i], head);
      if (call_.from.is_given()) {
#pragma unroll
        for (int i = 0; i < in_flight; ++i) rows[i] = call_.from[entries[i]];
      }
      bool is_bad = false;
#pragma unroll
      for (int i = 0; i < in_flight; ++i) {
        const bool exists = rows[i] >= 0 && rows[i] < call_.source_rows;
        is_bad = is_bad || !exists;
        if (exists && first + i * step < end) packs[i] = cuda::load<Width>(source + rows[i] * call_.inner);
      }
#pragma unroll
      for (int i = 0; i < in_flight; ++i) {
        if (first + i * step < end) add(cuda::convert_pack<Compute<T>>(packs[i]), factors[i]);
      }
#pragma unroll 1
      for (int64_t at = first; is_bad && at < min(end, first + in_flight * step); at += step)
        call_.source_row(call_.sorted.entry_at(at));  // which reports it
    }
  }

  __device__ __forceinline__ void add(const Totals& values, Compute<T> factor = 1) {
#pragma unroll
    for (int i = 0; i < Width; ++i) totals_[i] += values[i] * factor;
  }

  __device__ __forceinline__ void add_base(int64_t row) {
    if (call_.base != nullptr && column_ < call_.inner)
      add(cuda::convert_pack<Compute<T>>(cuda::load<Width>(call_.base + offset_of(row))));
  }

  __device__ __forceinline__ void write(int64_t row) const {
    if (column_ < call_.inner) cuda::store(call_.out + offset_of(row), cuda::convert_pack<T>(totals_));
  }

  /// Gives the first team the sum over the block's teams. The whole block must call it.
  __device__ __forceinline__ void join_teams() {
    __shared__ Totals of_thread[add_threads];
#pragma unroll 1
    for (int mask = plan_.lanes; mask < cuda::warp_size; mask *= 2) add(cuda::shuffle_xor(totals_, mask));
    __syncthreads();  // an earlier call may still be reading
    of_thread[threadIdx.x] = totals_;
    __syncthreads();
    for (int warp = 1; threadIdx.x < plan_.lanes && warp < add_warps; ++warp)
      add(of_thread[warp * cuda::warp_size + threadIdx.x]);
  }

  __device__ __forceinline__ Totals take() {
    const Totals taken = totals_;
    totals_ = {};
    return taken;
  }

  __device__ __forceinline__ int lane() const { return static_cast<int>(threadIdx.x) & (plan_.lanes - 1); }

 private:
  __device__ __forceinline__ int64_t offset_of(int64_t row) const {
    return (outer_ * call_.sorted.rows + row) * call_.inner + column_;
  }

  const IndexAdd<T>& call_;
  const AddPlan& plan_;
  int64_t outer_, column_;
  Totals totals_ = {};
};

/// The block's job, where the piece starts in a crowded row. The row's first piece also takes the entries before it.
template <class T, int Width>
__device__ __forceinline__ void add_piece(const IndexAdd<T>& call, const AddPlan& plan, int team, int64_t row,
                                          cuda::Pack<Compute<T>, Width>* partials, unsigned* tickets) {
  if (row == call.sorted.rows) return;
  const int64_t begin = call.sorted.start_of(row), end = call.sorted.start_of(row + 1);
  if (end - begin <= plan.piece) return;
  const auto job = plan.by_tiles(blockIdx.x);
  const auto own = plan.by_pieces(job.quotient);
  const int64_t piece = own.remainder, first = ceil_div(begin, plan.piece), count = ceil_div(end, plan.piece) - first;
  TileSum<T, Width> sum(call, plan, own.quotient, job.remainder);
  sum.add_entries((piece == first ? begin : piece * plan.piece) + team, min(end, (piece + 1) * plan.piece), plan.teams);
  sum.join_teams();
  if (count > 1) {
    const int64_t first_job = blockIdx.x - (piece - first) * plan.tiles;
    const auto of_piece = sum.take();
    if (team == 0) partials[blockIdx.x * plan.lanes + sum.lane()] = of_piece;
    if (!cuda::is_last_block(tickets + first_job, static_cast<unsigned>(count))) return;
#pragma unroll 4
    for (int64_t i = team; i < count; i += plan.teams)
      sum.add(partials[(first_job + i * plan.tiles) * plan.lanes + sum.lane()]);
    sum.join_teams();
  }
  if (team != 0) return;
  sum.add_base(row);
  sum.write(row);
}

template <class T, int Width>
__global__ void __launch_bounds__(add_threads, 4)
    index_add_kernel(const __grid_constant__ IndexAdd<T> call, const __grid_constant__ AddPlan plan,
                     cuda::Pack<Compute<T>, Width>* partials, unsigned* tickets) {
  cuda::wait_for_earlier_kernels();
  const int team = static_cast<int>(threadIdx.x) >> (__ffs(plan.lanes) - 1);
  const int64_t piece = plan.by_pieces(plan.by_tiles(blockIdx.x).quotient).remainder;
  const int64_t row_of_piece = blockIdx.x < plan.jobs ? call.sorted.row_at(piece * plan.piece) : call.sorted.rows;
  for (int64_t unit = int64_t{blockIdx.x} * plan.teams + team; unit < plan.units;
       unit += int64_t{gridDim.x} * plan.teams) {
    const auto [line, tile] = plan.by_tiles(unit);
    const auto [outer, row] = plan.by_rows(line);
    TileSum<T, Width> sum(call, plan, outer, tile);
    const int64_t begin = call.sorted.start_of(row), end = call.sorted.start_of(row + 1);
    sum.add_base(row);
    if (end - begin > plan.piece) continue;
    sum.add_entries(begin, end, 1);
    sum.write(row);
  }
  add_piece<T, Width>(call, plan, team, row_of_piece, partials, tickets);
  if (cuda::thread_index() == 0) call.check_index();
}

template <class T, int Width>
void launch_index_add(const Call& call, const AddPlan& plan) {
  const unsigned blocks = std::max(cuda::blocks_for(plan.units, plan.teams), static_cast<unsigned>(plan.jobs));
  cuda::launch_early(call, index_add_kernel<T, Width>, {blocks, add_threads}, IndexAdd<T>(call), plan,
                     call.scratch<cuda::Pack<Compute<T>, Width>>(), call.tickets());
}

Kernel index_add_teams() {
  const auto scratch = [](const Call& call) {
    const AddPlan plan(call);
    return plan.jobs * plan.lanes * plan.width * size_of(compute_dtype(call.output().dtype()));
  };
  const auto run = [](const Call& call) {
    const AddPlan plan(call);
    with_dtype(call.output().dtype(), [&]<class T>() {
      constexpr int wide = std::is_same_v<Compute<T>, float> ? cuda::pack_size<T> : 1;
      (plan.width > 1 ? launch_index_add<T, wide> : launch_index_add<T, 1>)(call, plan);
    });
  };
  return {.name = "teams", .device = DeviceType::cuda, .scratch = scratch, .run = run, .may_overlap = true};
}

const Kernel& index_add_cuda = add_kernel("index_add", index_add_teams());
const Kernel& fused_index_add_cuda = add_kernel("fused_index_add", index_add_teams());

}  // namespace
}  // namespace kiln::detail
