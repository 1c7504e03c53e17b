#pragma once

#include "kiln/kernel/layout.h"
#include "matmul/gpu/operands.h"

/// How to run the block of pipelined_product.cuh, for a product or for an op that comes down to one.
namespace kiln::detail::product {

/// Whether the copy engine and the matrix units can take the call's operands.
bool can_pipeline(const Call& call, const Gemm& gemm, int gates);

/// An estimate for cuBLASLt, with the launches that an epilogue would save, in microseconds.
double library_time(const Gemm& gemm, const Savings& savings, double multiprocessors);

struct Demands {
  int gates;
  bool has_epilogue, takes_moments;
  double bytes;  // that must pass to and from memory
};

/// The device function round the block, as `KernelBody` has it. `launch` adds the tensor maps, and queues body 0.
struct PipelinedBody {
  const char *header, *function, *arguments;
  std::function<void(const Call&, PipelinedArguments, const BlockGrid&, const Epilogue&)> launch;
};

/// One way to share a product out.
struct Sharing {
  Pipeline block;
  Split split;
  int64_t tiles, blocks;  // of each split
  int64_t stages = 0;
  unsigned band = 8;
  bool keeps_b = false;
  double time = 0;  // an estimate, in microseconds

  int64_t rounds() const { return ceil_div(tiles, blocks); }
  int64_t steps() const { return ceil_div(split.terms, int64_t{Pipeline::depth}); }
  /// One for each warp that writes a column.
  int64_t parts_of_moments(const Gemm& gemm) const {
    return blocks / ceil_div(gemm.n, int64_t{block.columns}) * (block.writers() / 32);
  }

  EpiloguePlan plan(const Call& call, const Gemm& gemm, const PipelinedBody& body) const;
};

/// The one with the least estimate. There is none only for the moments of very many columns.
std::optional<Sharing> best_sharing(const Gemm& gemm, const Demands& demands, Device device);

}  // namespace kiln::detail::product
