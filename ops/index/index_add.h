#pragma once

#include "index/sorted_index.h"

namespace kiln::detail {

/// The sizes in a call of index_add or fused_index_add, which <kiln/detail/index_ops.h> describes.
struct IndexAddExtent {
  SortedIndex sorted;
  int64_t outer, inner;
  int64_t source_rows;
  int64_t heads = 1, head_size;

  explicit IndexAddExtent(const Call& call) : IndexAddExtent(call, call.attrs<IndexAddAttrs>()) {}

 private:
  IndexAddExtent(const Call& call, const IndexAddAttrs& attrs)
      : sorted(call.input(IndexAddInput::index).shape(), attrs.dim - attrs.first, attrs.size) {
    const Shape& source = call.input(IndexAddInput::source).shape();
    const int end = attrs.first + call.input(IndexAddInput::index).rank();
    outer = source.slice(0, attrs.first).numel();
    source_rows = source.slice(attrs.first, end).numel();
    inner = source.slice(end, source.rank()).numel();
    if (call.has_input(IndexAddInput::factor)) heads = call.input(IndexAddInput::factor).size(1);
    head_size = inner / heads;
  }
};

/// The operands of such a call. Pass it to a kernel by value.
template <class T>
struct IndexAdd : IndexAddExtent {
  IndexReader index, from;
  const T *source, *base, *factor;
  T* out;

  explicit IndexAdd(const Call& call)
      : IndexAddExtent(call),
        index(call, IndexAddInput::index, call.attrs<IndexAddAttrs>().size),
        from(call, IndexAddInput::from, source_rows),
        source(call.in<T>(IndexAddInput::source)),
        base(call.in<T>(IndexAddInput::base)),
        factor(call.in<T>(IndexAddInput::factor)),
        out(call.out<T>()) {
    sorted.keys = call.in<int64_t>(IndexAddInput::sorted);
  }

  /// The row of the source that an entry adds. One that is out of range is reported, and gives `source_rows`.
  KILN_HOST_DEVICE int64_t source_row(int64_t entry) const { return from.is_given() ? from.checked(entry) : entry; }

  KILN_HOST_DEVICE Compute<T> factor_of(int64_t entry, int64_t head) const {
    return factor != nullptr ? convert<Compute<T>>(factor[entry * heads + head]) : Compute<T>{1};
  }

  /// Reports the first entry of the index that is out of range, which the sort has put after all others.
  KILN_HOST_DEVICE void check_index() const {
    const int64_t position = sorted.start_of(sorted.rows);
    if (position < sorted.entries) index.checked(sorted.entry_at(position));
  }
};

void add_sorted_rows_on_cpu(const Call& call);

}  // namespace kiln::detail
