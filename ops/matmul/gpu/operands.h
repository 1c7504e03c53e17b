#pragma once

#include <algorithm>

#include "matmul/gemm.h"
#include "matmul/gpu/arguments.h"

/// How the host describes a product to kiln's own CUDA kernels.
namespace kiln::detail::product {

/// Whether it is one product, with a contiguous c, in which an int holds each offset.
bool fits_arguments(const Gemm& gemm);

/// Whether it is an f32 product whose time is mostly latency.
bool is_small(const Gemm& gemm);

Loads loads_of_a(const Gemm& gemm);
Loads loads_of_b(const Gemm& gemm);

/// Those of a call whose terms are not split.
Arguments arguments_of(const Call& call, const Gemm& gemm);

/// The largest power of two, up to `most`, that divides `count`.
inline int width_dividing(int64_t count, int64_t most) { return static_cast<int>(std::min(count & -count, most)); }

/// The type of the call's row sums, as generated code spells it; "void" if it takes none.
const char* row_sum_type(const Call& call);

/// How the terms of a product are shared among blocks, whose parts a second kernel adds.
struct Split {
  int64_t count = 1, terms = 0;

  /// Gives the plan that kernel as its second body, and room for the parts, if there are several.
  void add_to(EpiloguePlan& plan, const Call& call, const Gemm& gemm) const;
  /// The arguments of both kernels.
  Arguments arguments(const Call& call, const Gemm& gemm) const;
  /// Queues the second, if there is one.
  void add_parts(const Arguments& given, const Epilogue& epilogue) const;

 private:
  /// The threads that take turns at the parts of one sum.
  int lanes() const;
};

/// The plan that runs pipelined_product.cuh, if that can run the call, and is faster than cuBLASLt and what it saves.
std::optional<EpiloguePlan> plan_pipelined(const Call& call, const Savings& savings, int gates);
/// Likewise for holding_product.cuh.
std::optional<EpiloguePlan> plan_holding(const Call& call, const HeldWork& work);

}  // namespace kiln::detail::product
