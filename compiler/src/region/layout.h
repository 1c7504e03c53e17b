#pragma once

#include "region.h"

namespace kiln::detail {

/// Where a region's values lie on a GPU's chip, for one shape of block. Barriers cut its steps into *phases*. A value
/// that is multiplied, or whose columns move, is put in shared memory as it is made, and can be read from the next
/// phase on. Its place is free again in the phase after its last reader's.
struct ChipLayout {
  ChipLayout(const Region& region, const BlockShape& block, bool has_several_tiles);

  struct Buffer {
    int offset = -1, rows = 0, columns = 0, pitch = 0;  // in bytes, and in elements

    explicit operator bool() const { return rows > 0; }
  };

  struct Step {
    bool follows_barrier = false;
    Buffer buffer = {};              // of its value
    Buffer exchange = {};            // through which warps share a reduction
    bool is_from_registers = false;  // a product, whose operand needs no buffer
    bool is_copied_out = false;      // a store, from its operand's buffer
    bool is_early = false;           // a load, which is issued before the first step
    std::vector<int> rereads = {};   // operands that it takes from their buffers
  };

  /// How a total of outer products is shared among the warps, and the fragments of 16 by 8 that each then has.
  struct Rectangles {
    int warps_down = 1, warps_across = 1, strips = 0, packs = 0;
  };

  /// A thread's pairs of columns in each of its rows.
  int packs(int columns) const;

  BlockShape shape;
  bool loops;  // whether a block has several tiles
  std::vector<Step> steps;
  std::vector<Buffer> weights;
  std::vector<Rectangles> totals;
  std::vector<Buffer> shares;  // of each plain total, which the warps add up at the end
  int shared_bytes = 0;
  int registers = 0;  // an estimate of the most that a thread needs at once
  int phases = 1;
};

}  // namespace kiln::detail
