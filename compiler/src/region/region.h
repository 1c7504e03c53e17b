#pragma once

#include <future>

#include "../formula/fusion.h"
#include "../formula/tiling.h"

namespace kiln::detail {

/// How a GPU's block is laid over its tile of rows. Each warp has `strips` strips of 16 rows, and its share of the
/// columns.
struct BlockShape {
  int strips = 1, warps_down = 1, warps_across = 1;
  int resident = 1;  // blocks on a multiprocessor
  int unroll = 4;    // how many rounds of a product's loop are written out

  int rows() const { return 16 * strips * warps_down; }
  int warps() const { return warps_down * warps_across; }
};

/// A part of a step in which the rows of the batch do not meet, such as a small network's forward and backward pass.
/// One launch takes each tile of rows through all its `steps`, so the values between them stay on the chip. What adds
/// rows up, as a weight's gradient does, is a *total*: each block leaves its part of that, for a later sum.
struct Region {
  /// Where the element of a row and a column lies in an input of the region's call.
  struct Access {
    size_t input = 0;
    std::vector<Run> rows = {}, columns = {};

    /// Whether each row is one stretch of memory.
    bool is_plain(int width) const {
      return rows.size() == 1 && columns.size() == 1 && (width == 1 || columns[0].stride == 1);
    }
  };

  /// `count` columns of an operand, `step` apart.
  struct Piece {
    int first, count, step;
  };

  /// A matrix that all rows are multiplied by, as it lies in memory.
  struct Weight {
    size_t input;
    int rows, columns;
    int64_t stride;
    DType dtype;
  };

  /// Its input is [blocks, lines, width]. Only the total of outer products has more than one line.
  struct Total {
    size_t input;
    int lines, width;
    bool is_outer;
    Formula::Node reduction;
  };

  /// A step gives each row a value of `width` columns, up to `product`. The later kinds only use values.
  /// An operand of width 1, or one that is the same in all rows, repeats as far as is needed.
  struct Step {
    enum class Kind {
      load,
      column,     // each column's own number
      functor,    // these two are a formula's
      dropout,    //
      rearrange,  // a piece of each operand, side by side
      reduce,     // along `span` columns of the row
      product,    // of the first operand and a weight, plus any second operand
      store,
      check,  // of an index, as its node says
      total,  // takes its operand into a total
      outer,  // likewise the outer product of its two
    };

    Kind kind;
    Formula::Node node;  // its dtype, and its operands, which are earlier steps
    int width = 1;
    bool has_rows = true;
    Access access = {};
    int span = 0;
    std::vector<Piece> pieces = {};
    size_t index = 0;        // of the weight or the total
    bool is_turned = false;  // the weight's rows are the product's terms, and not its columns
  };

  Device device;
  int64_t rows = 0;
  std::vector<Step> steps = {};
  std::vector<Weight> weights = {};
  std::vector<Total> totals = {};
  std::vector<bool> is_written = {};  // for each input

  /// Blocks, or a CPU's tasks, take turns at the tiles. A GPU's last blocks may have none.
  int64_t tile_rows = 0, blocks = 0;
  BlockShape shape = {};
  size_t shared_bytes = 0;

  FusedKernel kernel = {};  // these two are set by `RegionKernels`
  rtc::Function function = {};

  const Step& operand(const Step& step, size_t i) const { return steps[step.node.operands[i]]; }
  /// What the loads and stores move.
  double bytes_moved() const;
  double multiply_adds() const;
};

/// Calls the op "fused_rows". The region must outlive the call.
void call_region(Region& region, TensorList inputs);
/// Null for a call of any other op.
Region* region_of(const Call& call);

/// Its kernel for the CPU.
void run_region_on_cpu(const Call& call);

/// The CUDA kernel "fused" for a call of that op. Its source depends on the number of rows only through the blocks'
/// shape, and through whether the last tile is full.
FusedKernel generate_kernel(const Region& region, const TensorList& inputs);

/// Compiles the kernels of those calls that are regions on a GPU, on other threads, while this one has other work.
class RegionKernels {
 public:
  explicit RegionKernels(const std::vector<Call>& calls);

  /// Waits for them, and loads them. Returns why that failed, or nothing.
  std::string load();

 private:
  std::vector<Region*> regions_;
  std::future<void> compiled_;
};

}  // namespace kiln::detail
