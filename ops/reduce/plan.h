#pragma once

#include <array>
#include <cstdint>

#include "kiln/detail/op_attrs.h"
#include "kiln/kernel/call.h"

/// The reduction engine. An op supplies a reducer, which serves both `cpu_engine.h` and `cuda_engine.cuh`:
///
///     using In, Acc, Out;                   // the input's element, a partial result, the output's element
///     static constexpr bool uses_position;  // whether `load` reads the place among the reduced elements
///     Reducer(int64_t length, Mode mode);   // how many elements each output reduces, and which of its ops this is
///     Acc identity();
///     Acc load(In value, int64_t position);
///     Acc combine(Acc a, Acc b);            // associative and commutative
///     Out finish(Acc total);
///
/// A reducer is compiled for each dtype and layout, which is slow, so ops that differ little share one through `Mode`.
///
/// A centred reducer takes only floats, and sums terms that depend on a centre, as a variance does. Its `combine` is
/// slow, so the CPU first finds the largest of some neighbours while they are in its cache, and then sums about that:
///
///     Term term(Compute<In> value, Compute<In> centre);
///     Acc of_terms(int64_t count, Compute<In> centre, Term sum, Term sum_of_squares);
namespace kiln::detail {

template <class Reducer>
concept Centred = requires {
  typename Reducer::Term;
};

struct Axis {
  int64_t size = 1;
  int64_t stride = 0;
  int64_t out_stride = 0;  ///< 0 on a reduced axis.
};

/// Dimensions in the order in which they are walked, fastest first, merged where the strides allow. Never empty.
struct Axes {
  std::array<Axis, max_rank> axis;
  int rank = 1;
  int64_t count = 1;  ///< The product of the sizes.
};

/// A reduction of any strided input, as two independent walks.
struct ReducePlan {
  Axes kept, reduced;
  /// Whether neighbours in memory go to different outputs, as down the columns of a matrix, rather than to the same.
  bool by_columns = false;
};

/// Plans a call that has ReduceAttrs.
/// With `keep_order`, the reduced elements are walked in row-major order instead of the order of memory.
ReducePlan plan_reduction(const Call& call, bool keep_order);

}  // namespace kiln::detail
