#pragma once

#include <optional>

#include "kiln/kernel.h"

/// The op `resize`, which is linear interpolation along one dimension: each entry of the result mixes two neighbours
/// of the input. Its gradient is the same op, transposed, where an entry sums the run of entries that it went into.
namespace kiln::resize {

/// The two neighbours of an entry, and the share of the second.
template <class C>
struct Mix {
  int64_t before, after;
  C share;
};

struct Attributes {
  int64_t dim, from, to;
  double step;  ///< Between the resized entries, in the others.
  bool align_corners = false, is_transposed = false;
  std::optional<DType> dtype = {};  ///< Of the output, if not the input's. One must be the other's compute type.

  /// Places are found in the compute type `C`, as in PyTorch.
  template <class C>
  KILN_HOST_DEVICE Mix<C> mix(int64_t entry) const {
    const C half = align_corners ? 0 : 0.5, signed_place = (static_cast<C>(entry) + half) * static_cast<C>(step) - half;
    const C place = signed_place > 0 ? signed_place : 0;
    const int64_t before = static_cast<int64_t>(place) < from ? static_cast<int64_t>(place) : from - 1;
    return {before, before + 1 < from ? before + 1 : before, place - static_cast<C>(before)};
  }

  /// The first resized entry that uses none before `source`; `to` if there is no such entry.
  template <class C>
  KILN_HOST_DEVICE int64_t first_from(int64_t source) const {
    if (source <= 0 || source >= from) return source <= 0 ? 0 : to;
    const C guess = (static_cast<C>(source) + (align_corners ? 0 : C{0.5})) / static_cast<C>(step);
    int64_t entry = guess < static_cast<C>(to) ? static_cast<int64_t>(guess) : to;
    while (entry > 0 && mix<C>(entry - 1).before >= source) --entry;
    while (entry < to && mix<C>(entry).before < source) ++entry;
    return entry;
  }

  /// Calls `add(source, weight)` for the terms of one entry of the output, in order.
  template <class C, class Add>
  KILN_HOST_DEVICE void for_each_term(int64_t entry, const Add& add) const {
    if (!is_transposed) {
      const Mix<C> own = mix<C>(entry);
      add(own.before, 1 - own.share);
      return add(own.after, own.share);
    }
    for (int64_t source = first_from<C>(entry - 1), end = first_from<C>(entry + 1); source < end; ++source) {
      const Mix<C> other = mix<C>(source);
      add(source, (other.before == entry ? 1 - other.share : 0) + (other.after == entry ? other.share : 0));
    }
  }
};

/// The input as [outer, sources, inner], and the output as [outer, entries, inner].
struct Sizes {
  explicit Sizes(const Call& call) : attributes(call.attrs<Attributes>()) {
    const Shape& shape = call.output().shape();
    const auto dim = static_cast<int>(attributes.dim);
    sources = call.input(0).size(dim);
    entries = shape[dim];
    inner = shape.slice(dim + 1, shape.rank()).numel();
  }

  Attributes attributes;
  int64_t sources, entries, inner;
};

/// Calls `body<In, Out>()` with the call's element types.
template <class Body>
void with_types(const Call& call, const Body& body) {
  const DType in = call.input(0).dtype(), out = call.output().dtype();
  with_floating(size_of(in) < size_of(out) ? in : out, [&]<class T>() {
    if (in == out) return body.template operator()<T, T>();
    if (size_of(in) < size_of(out)) return body.template operator()<T, Compute<T>>();
    body.template operator()<Compute<T>, T>();
  });
}

Tensor apply(const Tensor& x, const Attributes& attributes);

}  // namespace kiln::resize
