// An f32 product on the CPU. Each thread takes a rectangle of c and works alone, with no barrier: it copies a block
// of b into panels that stay in its second-level cache, and runs strips of a past them.
#include "matmul/cpu_product.h"

#include <limits>

#include "kiln/detail/cpu_vectors.h"
#include "kiln/detail/long_sums.h"
#include "kiln/device.h"
#include "kiln/kernel/layout.h"
#include "kiln/kernel/parallel.h"
#include "matmul/cpu_tile.h"

namespace kiln::detail {
namespace {

namespace tile = product_tile;

constexpr int64_t tile_rows = tile::height;
constexpr int64_t most_columns = 1024;
constexpr int64_t most_depth = 256;
constexpr int64_t block_size = int64_t{64} * 1024;  // 256 KB
/// A transposed a is copied too, this many rows at a time: in place, its terms would share a few sets of the cache.
constexpr int64_t band_rows = 96;
constexpr int64_t multiply_adds_worth_a_thread = int64_t{1} << 17;

/// The size of the fewest equal pieces of `length` that are multiples of `unit` and about `most` at most.
int64_t even_piece(int64_t length, int64_t most, int64_t unit) {
  return ceil_div(ceil_div(length, ceil_div(length, most)), unit) * unit;
}

/// A thread's scratch: a block of b, and then a band of a.
struct Blocking {
  int64_t width, depth, columns, panels_size, size;

  explicit Blocking(const Gemm& gemm)
      : width(tile::panel_width(vector_bytes())),
        depth(even_piece(gemm.k, most_depth, 16)),
        columns(ceil_div(std::min({gemm.n, block_size / depth, most_columns}), 2 * width) * 2 * width),
        panels_size(depth * columns),
        size(panels_size + (gemm.a.transposed ? depth * band_rows : 0)) {}
};

/// Each block of terms adds to c. Where there are many, the scratch starts with the totals of `LongSums`: for each row
/// of c, those of its elements and then that of the row's sum in a.
int64_t totals_size(const Gemm& gemm, const Blocking& blocking) {
  constexpr int64_t cache_line = 16;
  const int64_t size = ceil_div(gemm.batch * gemm.m * (gemm.n + 1), cache_line) * cache_line;
  return LongSums<float>::room(size, (gemm.k - 1) / blocking.depth);
}

int64_t wanted_workers(const Gemm& gemm) {
  const int64_t outputs = gemm.batch * gemm.m * gemm.n;
  return std::clamp<int64_t>(outputs / ceil_div(multiply_adds_worth_a_thread, gemm.k), 1, num_threads());
}

/// Cuts each matrix of c into the rectangles that let the busiest worker finish first.
class Grid {
 public:
  Grid(const Gemm& gemm, int64_t width, int64_t workers)
      : gemm_(gemm), width_(width), strips_(ceil_div(gemm.m, tile_rows)), panels_(ceil_div(gemm.n, width)) {
    // A term costs a cycle for each row of a panel, and these for each number that is fetched or copied.
    const double a_cost = gemm.a.transposed ? 0.4 : 0.25, b_cost = gemm.b.transposed ? 0.5 : 0.3;
    double least = std::numeric_limits<double>::infinity();
    for (int64_t down = 1; down <= std::min(workers, strips_); ++down) {
      for (int64_t across = 1; across <= std::min(workers / down, panels_); ++across) {
        const auto rows = static_cast<double>(ceil_div(strips_, down) * tile_rows);
        const auto panels = static_cast<double>(ceil_div(panels_, across));
        const auto turns = static_cast<double>(ceil_div(gemm.batch * down * across, workers));
        const double cost = turns * (rows * (panels + a_cost) + panels * static_cast<double>(width) * b_cost);
        if (cost >= least) continue;
        least = cost;
        down_ = down;
        across_ = across;
      }
    }
  }

  int64_t count() const { return gemm_.batch * down_ * across_; }

  ProductBlock operator[](int64_t index) const {
    const auto row = [&](int64_t i) { return std::min(strips_ * i / down_ * tile_rows, gemm_.m); };
    const auto column = [&](int64_t j) { return std::min(panels_ * j / across_ * width_, gemm_.n); };
    const int64_t i = index / across_ % down_, j = index % across_;
    return {index / across_ / down_, row(i), row(i + 1) - row(i), column(j), column(j + 1) - column(j)};
  }

 private:
  const Gemm& gemm_;
  int64_t width_, strips_, panels_;
  int64_t down_ = 1, across_ = 1;
};

class Worker {
 public:
  Worker(const Gemm& gemm, const TiledOperands& operands, const Blocking& blocking, float* totals, float* scratch)
      : gemm_(gemm),
        operands_(operands),
        blocking_(blocking),
        totals_(totals),
        panels_(scratch),
        band_(scratch + blocking.panels_size),
        finish_(operands.epilogue != nullptr ? operands.epilogue->finisher() : nullptr) {}

  void multiply(const ProductBlock& whole) const {
    const int64_t columns = even_piece(whole.columns, blocking_.columns, 2 * blocking_.width);
    for (int64_t left = 0; left < whole.columns; left += columns) {
      ProductBlock block{whole.matrix, 0, 0, whole.column + left, std::min(columns, whole.columns - left)};
      for (int64_t term = 0; term < gemm_.k; term += blocking_.depth) {
        const int64_t depth = std::min(blocking_.depth, gemm_.k - term);
        pack_panels(panels_, element_at(operands_.b, gemm_.b, block.matrix, term, block.column), gemm_.b, depth,
                    block.columns);
        for (int64_t top = 0; top < whole.rows; top += band_rows) {
          block.row = whole.row + top;
          block.rows = std::min(band_rows, whole.rows - top);
          multiply_band(block, term, depth);
          if (finish_ && term + depth == gemm_.k) finish(block);
        }
      }
    }
  }

 private:
  void multiply_band(const ProductBlock& block, int64_t term, int64_t depth) const {
    carry(block, term, term + depth == gemm_.k);
    const bool is_copied = gemm_.a.transposed;
    const float* const a = element_at(operands_.a, gemm_.a, block.matrix, block.row, term);
    if (is_copied) tile::pack_lines<tile_rows>(band_, a, gemm_.a.leading, depth, block.rows);
    if (operands_.row_sums != nullptr && block.column == 0) sum_rows(block, a, term, depth);

    const float* const bias = operands_.bias != nullptr ? operands_.bias + block.column : nullptr;
    for (int64_t top = 0; top < block.rows; top += tile_rows) {
      float* const c = element_at(operands_.c, gemm_.c, block.matrix, block.row + top, block.column);
      const tile::Strip strip{
          .rows = std::min(tile_rows, block.rows - top),
          .columns = block.columns,
          .depth = depth,
          .a = is_copied ? band_ + top * depth : a + top * gemm_.a.leading,
          .a_row_stride = is_copied ? 1 : gemm_.a.leading,
          .a_term_stride = is_copied ? tile_rows : 1,
          .panels = panels_,
          .c = c,
          .c_leading = gemm_.c.leading,
          .addend = term > 0 ? c : bias,
          .addend_leading = term > 0 ? gemm_.c.leading : 0,
      };
      with_widest_vectors([&]<int Bytes>(VectorBytes<Bytes>) { tile::multiply_strip<Bytes>(strip); });
    }
  }

  void finish(const ProductBlock& block) const {
    const int64_t first = (block.matrix * gemm_.m + block.row) * gemm_.n + block.column;
    if (block.columns == gemm_.n) return finish_(first, block.rows * gemm_.n);
    for (int64_t row = 0; row < block.rows; ++row) finish_(first + row * gemm_.n, block.columns);
  }

  /// Counts the block of terms before `term`. The sums are made whole before the last, which so leaves c finished.
  void carry(const ProductBlock& block, int64_t term, bool is_last) const {
    const int64_t done = term / blocking_.depth;
    if (done < LongSums<float>::chain) return;
    const auto update = [&](float* sums, float* totals, int64_t size) {
      LongSums<float> running{sums, totals, size, done - 1};
      running.added();
      if (is_last) running.finish();
    };
    for (int64_t row = block.row; row < block.row + block.rows; ++row) {
      float* const totals = totals_ + (block.matrix * gemm_.m + row) * (gemm_.n + 1);
      update(element_at(operands_.c, gemm_.c, block.matrix, row, block.column), totals + block.column, block.columns);
      if (operands_.row_sums != nullptr && block.column == 0) update(operands_.row_sums + row, totals + gemm_.n, 1);
    }
  }

  void sum_rows(const ProductBlock& block, const float* a, int64_t term, int64_t depth) const {
    float totals[band_rows] = {};
    const int64_t rows = block.rows, leading = gemm_.a.leading;
    with_widest_vectors([&](auto /*bytes*/) {
      const int64_t row_stride = gemm_.a.transposed ? 1 : leading, term_stride = gemm_.a.transposed ? leading : 1;
      for (int64_t at = 0; at < depth; ++at) {
        for (int64_t i = 0; i < rows; ++i) totals[i] += a[i * row_stride + at * term_stride];
      }
    });
    float* const sums = operands_.row_sums + block.row;
    for (int64_t i = 0; i < block.rows; ++i) sums[i] = term > 0 ? sums[i] + totals[i] : totals[i];
  }

  const Gemm& gemm_;
  const TiledOperands& operands_;
  const Blocking& blocking_;
  float* totals_;
  float* panels_;
  float* band_;
  Epilogue::Finisher finish_;
};

}  // namespace

void pack_panels(float* panels, const float* b, const MatrixLayout& layout, int64_t depth, int64_t columns) {
  with_widest_vectors([=]<int Bytes>(VectorBytes<Bytes>) {
    constexpr int64_t width = tile::panel_width(Bytes);
    if (layout.transposed) return tile::pack_transposed<width>(panels, b, layout.leading, depth, columns);
    tile::pack_lines<width>(panels, b, layout.leading, depth, columns);
  });
}

size_t tiled_scratch_bytes(const Gemm& gemm) {
  const Blocking blocking(gemm);
  return (totals_size(gemm, blocking) + wanted_workers(gemm) * blocking.size) * sizeof(float);
}

void multiply_in_tiles(const Gemm& gemm, const TiledOperands& operands, std::span<std::byte> scratch) {
  const Blocking blocking(gemm);
  const std::span floats(reinterpret_cast<float*>(scratch.data()), scratch.size() / sizeof(float));
  const std::span own = floats.subspan(totals_size(gemm, blocking));
  // A compiled step keeps its scratch when the number of threads grows.
  const int64_t most = std::min(wanted_workers(gemm), std::ssize(own) / blocking.size);
  const Grid grid(gemm, blocking.width, most);
  const int64_t workers = std::min(most, grid.count());
  parallel_for(workers, 1, [&](int64_t begin, int64_t end) {
    const Worker worker(gemm, operands, blocking, floats.data(), own.data() + begin * blocking.size);
    for (int64_t i = grid.count() * begin / workers; i < grid.count() * end / workers; ++i) worker.multiply(grid[i]);
  });
}

}  // namespace kiln::detail
