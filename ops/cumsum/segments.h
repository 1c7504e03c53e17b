#pragma once

#include "kiln/detail/kernel_tools.h"
#include "kiln/detail/op_attrs.h"

/// A running sum over [outer, size, inner] is cut along `size` into segments that are worked on side by side. Where
/// there are several, a first pass finds their totals, the running sum of those says what each starts from, and a last
/// pass writes the output. The cuts depend on the shape and the device alone, and so does the order of additions.
namespace kiln::scan {

using Attributes = detail::ScanAttrs;

/// The call's input as [outer, size, inner]. A scalar is one row of one element.
inline AroundDim extent_of(const Call& call) {
  const Shape& shape = call.input(0).shape();
  return shape.empty() ? AroundDim{1, 1, 1} : around_dim(shape, call.attrs<Attributes>().dim);
}

/// Where a segment of one line lies.
struct Segment {
  int64_t start, size;  // its first element in memory, and how many there are, `inner` apart
  int64_t total;        // its place among the totals, which are [outer, parts, inner]
  int64_t previous;     // that of the segment that the sum passes before it, or -1
};

struct Segments {
  AroundDim extent;
  int64_t length, parts;
  bool reverse;

  /// About `wanted` segments to a line, whose length is a multiple of `unit`.
  Segments(const AroundDim& whole, int64_t wanted, int64_t unit, bool from_end)
      : extent(whole),
        length(std::max<int64_t>(ceil_div(whole.size, std::max<int64_t>(wanted, 1) * unit), 1) * unit),
        parts(ceil_div(whole.size, length)),
        reverse(from_end) {}

  KILN_HOST_DEVICE int64_t count() const { return extent.outer * parts * extent.inner; }
  AroundDim extent_of_totals() const { return {extent.outer, parts, extent.inner}; }

  KILN_HOST_DEVICE Segment at(int64_t sample, int64_t part, int64_t column) const {
    const int64_t first = part * length, rest = extent.size - first, before = reverse ? part + 1 : part - 1;
    const int64_t total = (sample * parts + part) * extent.inner + column;
    return {(sample * extent.size + first) * extent.inner + column, rest < length ? rest : length, total,
            before >= 0 && before < parts ? total + (before - part) * extent.inner : -1};
  }
};

/// Calls `body.operator()<T>()` with the element type of the call's output.
template <class Body>
void with_element(const Call& call, const Body& body) {
  if (call.output().dtype() == DType::i64) return body.template operator()<int64_t>();
  with_floating(call.output().dtype(), body);
}

size_t cpu_scratch(const Call& call);
void run_on_cpu(const Call& call);

}  // namespace kiln::scan
