// A team of up to 32 threads writes a tile of one row: each thread keeps a pack of columns, and adds the row's entries
// in their order. That needs no atomics, and writes the output once. Where the rows far outnumber the entries, the
// output is filled first, and there is a team for each entry instead, of which a row's first does the work.
//
// A row with very many entries, such as a padding token's, would keep its team long after all others are done. So the
// sorted entries are also cut into pieces of one length, and a row with more entries than that is crowded: it holds the
// start of a piece or of several. A whole block adds up each such piece's part of the row, and the last block to finish
// adds those sums in order.
#include "index/index_add.h"

#include "copy/elements.h"
#include "kiln/detail/early_launch.cuh"

namespace kiln::detail {
namespace {

constexpr int add_threads = 256, add_warps = add_threads / cuda::warp_size;
constexpr int resident_add_blocks = 4;
/// About as many blocks as fill a large GPU.
constexpr int64_t enough_jobs = 1024;
/// The rows that a thread loads before it adds one.
constexpr int rows_in_flight = 4;

struct AddPlan {
  int width;         ///< Elements in a pack.
  int lanes, teams;  ///< Threads in a team, and teams in a block.
  int64_t tiles;     ///< In a row.
  bool by_entry;     ///< Whether the output is filled first.
  int64_t units;     ///< A team's work: [outer, rows or entries, tiles].
  int64_t piece, pieces;
  int64_t jobs;  ///< A block's work: [outer, pieces, tiles]. Each has a ticket, and room for its sums.
  cuda::Divider by_tiles, by_rows, by_piece, by_pieces, by_head_size;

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
    by_entry = extent.sorted.rows > 2 * extent.sorted.entries;
    const int64_t rows = by_entry ? extent.sorted.entries : extent.sorted.rows;
    units = extent.outer * rows * tiles;

    // Pieces are as short as they can be without needing more blocks than the rows do, or than fill a large GPU.
    const int64_t entries = extent.sorted.entries, columns = extent.outer * tiles;
    const int64_t most_jobs =
        std::clamp<int64_t>(std::max(units / teams, entries * columns / 256), enough_jobs, Call::ticket_count);
    piece = std::max<int64_t>(ceil_div(entries, std::max<int64_t>(most_jobs / columns, 1)), 32);
    pieces = piece < entries ? ceil_div(entries, piece) : 0;
    jobs = pieces * columns;
    by_tiles = cuda::Divider(tiles);
    by_rows = cuda::Divider(rows);
    by_piece = cuda::Divider(piece);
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

  /// Adds the entries at `first`, `first + step` and so on, before `end`. The whole team must call it. Finding where an
  /// entry's row lies takes two loads, one after the other, so each thread does that for a few, and tells the others.
  __device__ __forceinline__ void add_entries(int64_t first, int64_t end, int step) {
    const T* source = call_.source + outer_ * call_.source_rows * call_.inner + column_;
    const bool is_active = column_ < call_.inner;
    const int64_t head = is_active ? plan_.by_head_size(column_).quotient : 0;
    const unsigned team = (~0U >> (cuda::warp_size - plan_.lanes)) << (threadIdx.x % cuda::warp_size - lane());
#pragma unroll 1
    while (first < end) {
      uint32_t entries[rows_in_flight], rows[rows_in_flight];
#pragma unroll
      for (int i = 0; i < rows_in_flight; ++i) {
        const int64_t at = first + (lane() * rows_in_flight + i) * step;
        rows[i] = entries[i] = at < end ? static_cast<uint32_t>(call_.sorted.entry_at(at)) : none;
      }
      if (call_.from.is_given()) find_rows(entries, rows);
#pragma unroll 1
      for (int teller = 0; teller < plan_.lanes && first < end; ++teller, first += rows_in_flight * step) {
        Compute<T> factors[rows_in_flight] = {};
        cuda::Pack<T, Width> packs[rows_in_flight] = {};
#pragma unroll
        for (int i = 0; i < rows_in_flight; ++i) {
          const uint32_t row = __shfl_sync(team, rows[i], teller, plan_.lanes);
          const uint32_t entry = __shfl_sync(team, entries[i], teller, plan_.lanes);
          if (is_active && row != none) {
            packs[i] = cuda::load<Width>(source + row * call_.inner);
            factors[i] = call_.factor_of(entry, head);
          }
        }
#pragma unroll
        for (int i = 0; i < rows_in_flight; ++i) add(cuda::convert_pack<Compute<T>>(packs[i]), factors[i]);
      }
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
  static constexpr uint32_t none = UINT32_MAX;

  /// Looks the entries up in `from`, with no branch between the loads.
  __device__ __forceinline__ void find_rows(const uint32_t (&entries)[rows_in_flight],
                                            uint32_t (&rows)[rows_in_flight]) const {
    int64_t found[rows_in_flight];
#pragma unroll
    for (int i = 0; i < rows_in_flight; ++i) found[i] = entries[i] != none ? call_.from[entries[i]] : -1;
    uint32_t bad = none;
#pragma unroll
    for (int i = 0; i < rows_in_flight; ++i) {
      const bool exists = found[i] >= 0 && found[i] < call_.source_rows;
      rows[i] = exists ? static_cast<uint32_t>(found[i]) : none;
      bad = exists ? bad : min(bad, entries[i]);
    }
    if (bad != none) call_.from.checked(bad);
  }

  __device__ __forceinline__ int64_t offset_of(int64_t row) const {
    return (outer_ * call_.sorted.rows + row) * call_.inner + column_;
  }

  const IndexAdd<T>& call_;
  const AddPlan& plan_;
  int64_t outer_, column_;
  Totals totals_ = {};
};

/// Does a job if its piece starts in a crowded row. The row's first piece also takes the entries before it.
template <class T, int Width>
__device__ __forceinline__ void add_piece(const IndexAdd<T>& call, const AddPlan& plan, int team, uint32_t job,
                                          cuda::Pack<Compute<T>, Width>* partials, unsigned* tickets) {
  const auto [line, tile] = plan.by_tiles(job);
  const auto [outer, piece] = plan.by_pieces(line);
  // Of a crowded row, half a piece or more lies on one side.
  const int64_t start = piece * plan.piece, row = call.sorted.row_at(start);
  const int64_t before = call.sorted.row_at(max(start - plan.piece / 2, int64_t{0}));
  const int64_t after = call.sorted.row_at(min(start + plan.piece / 2, call.sorted.entries - 1));
  if (row == call.sorted.rows || (before != row && after != row)) return;
  const int64_t begin = call.sorted.start_of(row), end = call.sorted.start_of(row + 1);
  if (end - begin <= plan.piece) return;

  const int64_t first = plan.by_piece(begin + plan.piece - 1).quotient;
  const int64_t count = plan.by_piece(end + plan.piece - 1).quotient - first;
  TileSum<T, Width> sum(call, plan, outer, tile);
  if (piece == first && team == 0) sum.add_base(row);
  sum.add_entries((piece == first ? begin : start) + team, min(end, start + plan.piece), plan.teams);
  sum.join_teams();
  if (count > 1) {
    const int64_t first_job = job - (piece - first) * plan.tiles;
    const auto of_piece = sum.take();
    if (team == 0) partials[job * plan.lanes + sum.lane()] = of_piece;
    if (!cuda::is_last_block(tickets + first_job, static_cast<unsigned>(count))) return;
#pragma unroll 8
    for (int64_t i = team; i < count; i += plan.teams)
      sum.add(partials[(first_job + i * plan.tiles) * plan.lanes + sum.lane()]);
    sum.join_teams();
  }
  if (team == 0) sum.write(row);
}

template <class T, int Width>
__device__ __forceinline__ void add_unit(const IndexAdd<T>& call, const AddPlan& plan, int64_t unit) {
  const auto [line, tile] = plan.by_tiles(unit);
  const auto [outer, place] = plan.by_rows(line);
  const SortedIndex& sorted = call.sorted;
  int64_t row = place, begin = place, end = 0;
  if (plan.by_entry) {
    row = sorted.row_at(place);
    if (row == sorted.rows || (place > 0 && sorted.row_at(place - 1) == row)) return;
    end = sorted.start_of(row + 1);
  } else {  // so each bucket is one row
    begin = sorted.starts()[row];
    end = sorted.starts()[row + 1];
  }
  TileSum<T, Width> sum(call, plan, outer, tile);
  sum.add_base(row);
  if (end - begin > plan.piece) return;
  sum.add_entries(begin, end, 1);
  sum.write(row);
}

/// The first blocks take the units and the last the jobs. In a large grid, some do both.
template <class T, int Width>
__global__ void __launch_bounds__(add_threads, resident_add_blocks)
    index_add_kernel(const __grid_constant__ IndexAdd<T> call, const __grid_constant__ AddPlan plan,
                     cuda::Pack<Compute<T>, Width>* partials, unsigned* tickets) {
  cuda::wait_for_earlier_kernels();
  const int team = static_cast<int>(threadIdx.x) >> (__ffs(plan.lanes) - 1);
  const int64_t unit = int64_t{blockIdx.x} * plan.teams + team, job = blockIdx.x - (gridDim.x - plan.jobs);
  if (unit < plan.units) add_unit<T, Width>(call, plan, unit);
  if (job >= 0) add_piece<T, Width>(call, plan, team, static_cast<uint32_t>(job), partials, tickets);
  if (cuda::thread_index() == 0) call.check_index();
}

template <class T, int Width>
void launch_index_add(const Call& call, const AddPlan& plan) {
  if (plan.by_entry) {
    const bool has_base = call.has_input(IndexAddInput::base);
    copy_elements(call, call.output(), has_base ? Operand(call.input(IndexAddInput::base)) : Operand(0));
  }
  const int64_t of_units = ceil_div(plan.units, plan.teams);
  const unsigned blocks =
      cuda::blocks_for(std::max({of_units, plan.jobs, std::min(of_units + plan.jobs, enough_jobs)}), 1);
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
