#include "tiling.h"

#include <algorithm>
#include <bit>

#include "../passes/views.h"
#include "kiln/detail/gpu.h"
#include "kiln/kernel/require.h"
#include "kiln/ops/factory.h"

namespace kiln::detail {
namespace {

using Array = Formula::Array;
using Node = Formula::Node;
using Store = Formula::Store;

constexpr int threads = GpuTile::threads;
/// A thread holds so many values of each node at ease, and twice as many where it keeps no totals.
constexpr int easy_values = 16;
/// Fewer neighbours than this waste most of each 32 bytes that a GPU fetches.
constexpr int least_run = 8;

int power_of_two_from(int64_t count, int most) {
  return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(std::clamp<int64_t>(count, 1, most))));
}

bool is_reduction(const Node& node) { return node.kind == Node::Kind::reduction; }

Matrix with_columns(const Formula& formula, Axes columns, bool holds_rows) {
  const Axes rows = formula.all_axes() & ~columns;
  return {
      columns, rows, formula.count(columns), formula.count(rows), holds_rows, has_dim(rows, formula.sizes.rank() - 1)};
}

/// A turned matrix holds several rows side by side, which are then shorter.
bool fits_a_block(const Formula& formula, const Matrix& matrix) {
  const int64_t most = threads * easy_values * (has_totals(formula, matrix) ? 1 : 2);
  return matrix.column_count * (matrix.is_turned ? least_run : 1) <= most;
}

/// Of long turned rows a block holds so few that it reads only part of each line. That matters where the formula is
/// too large for the cache to keep the rest.
bool wastes_lines(const Formula& formula, const Matrix& matrix) {
  Matrix with_whole_lines = matrix;
  with_whole_lines.column_count *= 4;
  return matrix.holds_rows && matrix.is_turned && formula.count() > int64_t{1} << 21 &&
         !fits_a_block(formula, with_whole_lines);
}

/// A store may repeat its element along whole rows or columns, where the first position writes it. It must then not be
/// loaded too, unless a reduction along the row comes between.
bool can_store(const Formula& formula, const Matrix& matrix, const Store& store) {
  const Node& node = formula.nodes[store.node];
  const Axes axes = store.array.axes();
  if (matrix.is_total(node) ? (axes & node.reduced) != 0 : store.part_stride != 0) return false;
  if (formula.count(axes) == formula.count()) return true;
  if (std::ranges::none_of(formula.nodes, is_reduction)) return false;
  const auto loads_it = [&](const Node& other) {
    return other.kind == Node::Kind::load && shares_storage(other.array.tensor, store.array.tensor);
  };
  if (matrix.holds_rows && axes == matrix.rows) return true;
  return (axes == matrix.rows || axes == matrix.columns || axes == 0) && std::ranges::none_of(formula.nodes, loads_it);
}

bool suits(const Formula& formula, const Matrix& matrix) {
  for (const Node& node : formula.nodes) {
    if (matrix.is_total(node) && node.reduced != matrix.rows && node.reduced != formula.all_axes()) return false;
    for (const int operand : node.operands) {
      if (operand != Node::number && matrix.is_total(formula.nodes[operand])) return false;
    }
  }
  return (!matrix.holds_rows || fits_a_block(formula, matrix)) &&
         std::ranges::all_of(formula.stores, [&](const Store& store) { return can_store(formula, matrix, store); });
}

/// With no reduction, all axes count rows, but for two cases. A tile of both sides of a transpose uses all that it
/// fetches. And a thread that keeps to its columns loads only once what repeats from row to row, such as a bias.
Matrix elementwise_matrix(const Formula& formula) {
  const int inner = formula.sizes.rank() - 1;
  bool transposes = false;
  Axes repeats = formula.all_axes();
  Formula::for_each_array(formula, [&](const Array& array) {
    const bool is_large = formula.count(array.axes()) == formula.count();
    if (is_large && array.strides[inner] > 1) transposes |= std::ranges::count(array.strides, 1) > 0;
    if (!is_large && array.strides[inner] != 0) repeats &= ~array.axes();
  });
  // A GPU's tile would store only parts of sectors if its rows were short and odd.
  const bool is_ragged = formula.device.is_cuda() && formula.sizes[inner] < 32 && formula.sizes[inner] % least_run != 0;
  if (transposes && formula.sizes[inner] >= least_run && !is_ragged) {
    Matrix matrix = with_columns(formula, 1U << inner, false);
    matrix.transposes = true;
    return matrix;
  }
  const Axes inside = ~(std::bit_ceil(repeats + 1) - 1);
  const bool keeps_columns = formula.count(inside) >= 4 * least_run && formula.count(repeats) >= 16;
  if (keeps_columns) return with_columns(formula, formula.all_axes() & ~repeats, false);
  // A CPU moves a block's short lines in one loop, but would find each run of one long line anew.
  const bool has_short_runs = formula.device.is_cpu() && inner > 0 && formula.sizes[inner] < 8 * least_run;
  return with_columns(formula, has_short_runs ? 1U << inner : 0, false);
}

/// Accesses of 16 bytes for the widest of the large arrays.
int widest_pack(const Formula& formula) {
  size_t bytes = 2;
  for (const Node& node : formula.nodes) {
    if (node.kind == Node::Kind::load && formula.count(node.array.axes()) == formula.count())
      bytes = std::max(bytes, size_of(node.dtype));
    if (is_reduction(node)) bytes = std::max(bytes, size_of(node.compute) / 2);
  }
  for (const Store& store : formula.stores) {
    if (store.array.axes() == formula.all_axes()) bytes = std::max(bytes, size_of(store.array.tensor.dtype()));
  }
  int width = static_cast<int>(16 / bytes);
  const auto is_broken = [&](const Store& store) {
    return store.array.strides[-1] == 1 && !is_packed(store.array, width);
  };
  while (formula.sizes[-1] % width != 0 || std::ranges::any_of(formula.stores, is_broken)) width /= 2;
  return width;
}

/// Enough that each thread has 32 bytes on their way, or 64 where it has more to do than to load and store them. What
/// several positions share, as a pooling's window does its gradient, comes from memory only once.
int slots_for(const Formula& formula, const Matrix& matrix, int width) {
  int64_t bytes = 0;
  for (const Node& node : formula.nodes) {
    if (node.kind == Node::Kind::load && (node.array.axes() & matrix.rows) != 0 && node.array.strides[-1] != 0) {
      const int64_t sharers = std::min<int64_t>(formula.count(~node.array.axes()), 4);
      bytes += static_cast<int64_t>(size_of(node.dtype)) * width / sharers;
    }
  }
  const int wanted = matrix.columns != 0 || has_totals(formula, matrix) ? 64 : 32;
  return static_cast<int>(
      std::bit_floor<uint64_t>(std::clamp<int64_t>(wanted / std::max<int64_t>(bytes, 1), 1, width == 1 ? 8 : 4)));
}

int64_t count_parts(const Formula& formula, const Matrix& matrix) {
  if (!formula.device.is_cuda()) {  // the cut depends on the shape alone, not on the threads
    const CpuTile tile = cpu_tile(formula, matrix);
    const int64_t wanted = std::min(formula.count() >> 16, 32 / ceil_div(matrix.column_count, tile.columns));
    return std::clamp<int64_t>(wanted, 1, ceil_div(matrix.row_count, tile.rows));
  }
  const GpuTile tile = gpu_tile(formula, matrix);
  if (tile.chunks <= 2) return 1;  // a second launch takes as long as two chunks
  // Blocks that hold rows leave long parts, so there are only as many as run at once. Others take four chunks or more.
  const int64_t at_once = int64_t{2} * gpu::properties(formula.device).multiprocessors;
  const int64_t wanted = matrix.holds_rows
                             ? at_once
                             : std::clamp(tile.chunks / 4, at_once / tile.column_tiles,
                                          std::min<int64_t>(8 * at_once, 1024 * tile.column_tiles) / tile.column_tiles);
  return ceil_div(tile.chunks, ceil_div(tile.chunks, std::max<int64_t>(wanted, 1)));
}

/// Picoseconds: of a launch, for each byte of memory, for each cheap functor at a position, and for each access.
struct Prices {
  double launch, byte, functor, access;
};
constexpr int64_t line_bytes = 32;
constexpr double scattered_price = 1.5;  // a multiprocessor looks up one line in each cycle
constexpr Prices gpu_prices{1.5e6, 0.33, 0.05, 0.3}, cpu_prices{1e6, 50, 80, 5000};

/// A block keeps a row to itself, so a few long rows leave most of a GPU idle.
double busy_share(const Formula& formula, const Matrix& matrix) {
  if (wastes_lines(formula, matrix)) return 0.6;
  if (!matrix.holds_rows || matrix.column_count <= 4 * threads) return 1;
  return std::min(1.0, static_cast<double>(matrix.row_count) / gpu::properties(formula.device).multiprocessors);
}

}  // namespace

std::optional<Matrix> find_matrix(const Formula& formula) {
  const auto checked = [&](const Matrix& matrix) {
    return suits(formula, matrix) ? std::optional(matrix) : std::nullopt;
  };
  if (std::ranges::none_of(formula.nodes, is_reduction)) return checked(elementwise_matrix(formula));
  std::optional<Matrix> last_resort;
  for (const bool holds_rows : {true, false}) {
    for (const Node& node : formula.nodes) {
      if (!is_reduction(node)) continue;
      const Axes columns = holds_rows ? node.reduced : formula.all_axes() & ~node.reduced;
      const std::optional<Matrix> matrix = checked(with_columns(formula, columns, holds_rows));
      if (matrix && !wastes_lines(formula, *matrix)) return matrix;
      if (matrix) last_resort = matrix;
    }
  }
  return last_resort;
}

Matrix matrix_of(const Formula& formula) {
  const std::optional<Matrix> matrix = find_matrix(formula);
  if (!matrix) fail("a formula over ", formula.sizes, " has reductions that cannot run together");
  return *matrix;
}

bool has_totals(const Formula& formula, const Matrix& matrix) {
  return std::ranges::any_of(formula.nodes, [&](const Node& node) { return matrix.is_total(node); });
}

std::vector<Run> runs_of(const Formula& formula, const Array& array, Axes axes) {
  std::vector<Run> runs;
  for (int axis = formula.sizes.rank() - 1; axis >= 0; --axis) {
    if (!has_dim(axes, axis)) continue;
    if (!runs.empty() && array.strides[axis] == runs.back().size * runs.back().stride) {
      runs.back().size *= formula.sizes[axis];
    } else {
      runs.push_back({formula.sizes[axis], array.strides[axis]});
    }
  }
  if (runs.empty()) runs.push_back({1, 0});
  return runs;
}

bool is_packed(const Array& array, int width) {
  const auto keeps_alignment = [&](int64_t stride) { return stride % width == 0; };
  if (array.strides[-1] != 1 || !std::all_of(array.strides.begin(), array.strides.end() - 1, keeps_alignment))
    return false;
  if (!array.tensor.defined()) return keeps_alignment(array.offset);
  const size_t bytes = size_of(array.tensor.dtype());
  const auto base = reinterpret_cast<uintptr_t>(storage_of(array.tensor).data());  // null now means aligned later
  return (base + array.offset * bytes) % std::min<size_t>(16, width * bytes) == 0;
}

// What changes only from row to row, or from column to column, is read once for many positions.
bool is_scattered(const Formula& formula, const Array& array) {
  const auto step = array.strides[-1] * static_cast<int64_t>(size_of(array.tensor.dtype()));
  if (step < line_bytes || formula.sizes[-1] < least_run || formula.count(~array.axes()) < 4) return false;
  const Matrix matrix = matrix_of(formula);
  return matrix.columns == 0 || ((array.axes() & matrix.rows) != 0 && (array.axes() & matrix.columns) != 0);
}

GpuTile gpu_tile(const Formula& formula, const Matrix& matrix) {
  constexpr int64_t few_threads = 1 << 15;  // a smaller launch waits for latency alone, so its threads do little each
  const bool has_reductions = std::ranges::any_of(formula.nodes, is_reduction);
  const int width = formula.count() <= few_threads && !has_reductions ? 1 : widest_pack(formula);
  const int64_t row_packs = matrix.row_count / (matrix.is_turned ? width : 1);
  const int64_t column_packs = matrix.column_count / (matrix.is_turned ? 1 : width);
  if (matrix.holds_rows) {
    const int most =
        matrix.is_turned ? threads / power_of_two_from(row_packs, std::max(least_run / width, 1)) : threads;
    int lanes = power_of_two_from(ceil_div(column_packs, easy_values / width), most);
    const bool needs_no_parts = has_totals(formula, matrix) && row_packs * lanes <= 2 * threads;
    const int64_t most_spread = needs_no_parts ? 1 : std::min<int64_t>(column_packs, matrix.is_turned ? most : 32);
    while (lanes < most_spread && row_packs * lanes < few_threads) lanes *= 2;
    return {width, static_cast<int>(ceil_div(column_packs, lanes)), lanes, 1, ceil_div(row_packs, threads / lanes)};
  }
  int slots = slots_for(formula, matrix, width);
  while (slots > 1 && (slots > row_packs || (!has_reductions && formula.count() / width / slots < 2 * few_threads)))
    slots /= 2;
  int lanes = threads / power_of_two_from(ceil_div(row_packs, slots), threads);
  if (!matrix.is_turned) {
    const int most = std::min((matrix.transposes ? 4 : has_reductions ? 8 : 32) * std::max(4 / width, 1), 32);
    int side_by_side = power_of_two_from(column_packs, most);
    const int fewest = matrix.transposes && width == 1 ? 16 : 4;
    while (side_by_side > fewest && (side_by_side - column_packs % side_by_side) % side_by_side * 8 > column_packs)
      side_by_side /= 2;  // until the last tile idles an eighth at most
    lanes = std::max(lanes, side_by_side);
  }
  return {width, slots, lanes, ceil_div(column_packs, lanes), ceil_div(row_packs, threads / lanes * slots)};
}

// A row stays within a warp. With no reduction to share, its threads take a pack each, so that their stores lie
// together.
GpuTile held_tile(const Formula& formula, const Matrix& matrix) {
  const int width = widest_pack(formula);
  const int64_t packs = matrix.column_count / width;
  const bool has_reductions = std::ranges::any_of(formula.nodes, is_reduction);
  const int lanes = power_of_two_from(
      has_reductions && packs > 4 ? std::max<int64_t>(ceil_div(packs, easy_values / width), 4) : packs, 32);
  return {width, static_cast<int>(ceil_div(packs, lanes)), lanes, 1, 1};
}

CpuTile cpu_tile(const Formula& formula, const Matrix& matrix) {
  constexpr int64_t positions = 1024;  // a few nodes' values stay in the L1 cache
  if (matrix.is_turned) {
    const int64_t rows = std::min(
        matrix.row_count, matrix.holds_rows ? std::max<int64_t>(positions / matrix.column_count, 16) : positions);
    return {rows, matrix.holds_rows ? matrix.column_count : std::min(positions / rows, matrix.column_count)};
  }
  const int64_t most = matrix.holds_rows ? matrix.column_count : matrix.transposes ? 64 : 2 * positions;
  // Columns that lie outside the rows, as an image's number does, are far apart in memory.
  const int64_t together = formula.count(~(std::bit_ceil(matrix.rows + 1) - 1));
  const int64_t columns = std::min(matrix.holds_rows || together < least_run ? matrix.column_count : together, most);
  return {std::min(ceil_div(positions, columns), matrix.row_count), columns};
}

bool needs_splitting(const Formula& formula) {
  const Matrix matrix = matrix_of(formula);
  const auto is_split = [](const Store& store) { return store.part_stride != 0; };
  const auto spans_columns = [&](const Node& node) { return matrix.is_total(node) && node.reduced != matrix.rows; };
  return has_totals(formula, matrix) && std::ranges::none_of(formula.stores, is_split) &&
         (std::ranges::any_of(formula.nodes, spans_columns) || count_parts(formula, matrix) > 1);
}

FormulaList split_totals(Formula& formula) {
  return needs_splitting(formula) ? split_totals(formula, count_parts(formula, matrix_of(formula))) : FormulaList();
}

// In the later formulas, one of the axes that counted rows counts the parts.
FormulaList split_totals(Formula& formula, int64_t parts) {
  const Matrix matrix = matrix_of(formula);
  formula.parts = parts;
  const int parts_axis = std::countr_zero(matrix.rows);
  const std::vector<Node> whole = formula.nodes;
  FormulaList later;
  for (Store& store : formula.stores) {
    Node total = whole[store.node];
    if (!matrix.is_total(total)) continue;
    const Axes kept = (store.array.axes() | total.reduced) & matrix.columns;
    const Tensor buffer = empty({parts, formula.count(kept)}, {total.compute, formula.device});
    Array array{buffer, 0, Strides::filled(formula.sizes.rank(), 0)};
    Shape sizes = Shape::filled(formula.sizes.rank(), 1);
    for (int axis = sizes.rank() - 1; axis >= 0; --axis) {
      if (!has_dim(kept, axis)) continue;
      array.strides[axis] = sizes.numel();
      sizes[axis] = formula.sizes[axis];
    }
    const Array result = std::exchange(store.array, array);
    store.part_stride = sizes.numel();
    Node& first = formula.nodes[store.node];
    std::tie(first.dtype, first.reduced, first.divisor) = std::tuple(total.compute, matrix.rows, 1);

    sizes[parts_axis] = parts;
    array.strides[parts_axis] = parts > 1 ? store.part_stride : 0;
    auto second = std::ranges::find_if(later, [&](const Formula& other) {
      return other.sizes == sizes && other.nodes.back().reduced == total.reduced;
    });
    if (second == later.end()) second = later.insert(later.end(), {formula.device, sizes});
    total.operands = {second->add({Node::Kind::load, total.compute, array})};
    second->stores.push_back({result, second->add(total)});
  }
  for (Formula& second : later) second.simplify();
  return later;
}

double estimate_seconds(const FormulaList& formulas, bool is_handwritten) {
  if (formulas.empty()) return 0;
  const bool is_gpu = formulas.front().device.is_cuda();
  const Prices& prices = is_gpu ? gpu_prices : cpu_prices;
  // Each further formula is more code to compile and to fetch.
  double total = prices.launch * (0.75 + 0.25 * static_cast<double>(formulas.size()));
  for (const Formula& formula : formulas) {
    if (is_handwritten && formula.stands_for_a_lookup) {
      total += prices.byte * static_cast<double>(line_bytes * formula.count(formula.stores.front().array.axes()));
      continue;
    }
    const Matrix matrix = matrix_of(formula);
    double own = 0;
    // What changes only from row to row, or from column to column, is found once for many positions.
    const auto positions = [&](Axes axes) {
      const int64_t count =
          ((axes & matrix.rows) != 0 ? matrix.row_count : 1) * ((axes & matrix.columns) != 0 ? matrix.column_count : 1);
      return static_cast<double>(std::max(count, formula.count() / (is_gpu ? 8 : 256)));
    };
    const int width = is_gpu ? widest_pack(formula) : 0;
    // How many positions one access serves.
    const auto run_of = [&](const Array& array) -> int64_t {
      if (array.strides[-1] > 1) return is_gpu ? 1 : 8;
      return is_gpu ? width : std::min<int64_t>(runs_of(formula, array, formula.all_axes()).front().size, 1024);
    };
    // Memory moves in lines. The rest of one is wasted, unless the tile or a neighbouring array has a use for it.
    const auto waste_of = [&](const Array& array) {
      const auto bytes = static_cast<int64_t>(size_of(array.tensor.dtype()));
      if (array.axes() != formula.all_axes() || matrix.transposes) return 1.0;
      if (array.strides[-1] * bytes >= line_bytes && formula.sizes[-1] >= least_run)
        return static_cast<double>(line_bytes) / static_cast<double>(bytes);
      return runs_of(formula, array, formula.all_axes()).front().size * bytes < line_bytes ? 2.0 : 1.0;
    };
    const auto move = [&](const Array& array) {
      own += prices.byte * static_cast<double>(formula.count(array.axes()) * size_of(array.tensor.dtype())) *
             waste_of(array);
      own += prices.access * positions(array.axes()) / static_cast<double>(run_of(array));
      if (is_gpu && is_scattered(formula, array))  // or else it is copied first
        own += std::min(scattered_price * static_cast<double>(formula.count()), 2 * prices.launch);
    };
    const std::vector<Axes> axes = formula.axes_of_nodes();
    double work = 0;
    for (size_t i = 0; i < axes.size(); ++i) {
      const Node& node = formula.nodes[i];
      if (node.kind == Node::Kind::load) move(node.array);
      if (node.kind == Node::Kind::functor) work += positions(axes[i]) * (node.is_costly ? 8 : 1);
      if (node.kind == Node::Kind::position || node.kind == Node::Kind::check) work += positions(axes[i]);
      if (node.kind == Node::Kind::reduction) work += positions(formula.all_axes());
      // One draw serves four neighbours. A CPU makes many at once, for a long run of them.
      const bool draws_together = node.kind == Node::Kind::dropout && run_of(node.array) >= (is_gpu ? 4 : 64);
      if (node.kind == Node::Kind::dropout) work += positions(axes[i]) * (draws_together ? 10 : is_gpu ? 40 : 120);
    }
    for (const Store& store : formula.stores) move(store.array);
    const bool is_composite =
        formula.reduces() || std::ranges::count(formula.nodes, Node::Kind::position, &Node::kind) > 0;
    own += prices.functor * work * (is_handwritten && is_composite ? 0.4 : 1);
    total += own / (is_gpu ? busy_share(formula, matrix) : 1);
  }
  return total * 1e-12;
}

}  // namespace kiln::detail
