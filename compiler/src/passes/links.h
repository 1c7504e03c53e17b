#pragma once

#include <string_view>

#include "kiln/kernel/op.h"
#include "rewriter.h"
#include "slots.h"

/// How a pass finds the calls of its pattern. Each function gives none for none, so that they can be chained.
namespace kiln::detail {

/// A call of a pattern, or none.
struct Link {
  int step = -1;
  const Call* call = nullptr;

  explicit operator bool() const { return call != nullptr; }
  const Call* operator->() const { return call; }
  const Attrs& attrs() const { return CallAccess::attrs(*call); }
  const Kernel& kernel() const { return CallAccess::kernel(*call); }
  /// Undefined if the input was not given.
  Tensor optional_input(size_t i) const { return call->has_input(i) ? call->input(i) : Tensor(); }
};

/// The call at `step`, if it is of this op.
Link link_at(const Rewriter& rewriter, int step, std::string_view op);

/// The same, if its inputs are contiguous and have the shape and the device of its output, which is whole.
Link plain_link_at(const Rewriter& rewriter, int step, std::string_view op);

/// The call of `op` that made all that the tensor's storage holds before `step`.
Link maker_of(const Rewriter& rewriter, int step, const Tensor& tensor, std::string_view op);

/// The call of `op` whose output `output` is, element for element, what `reader` gets as input `input`.
Link source_of(const Rewriter& rewriter, const Link& reader, size_t input, std::string_view op, size_t output = 0);

/// The same for output 0, where nothing but `reader` needs it.
Link private_source_of(const Rewriter& rewriter, const Link& reader, size_t input, std::string_view op);

/// As `private_source_of`, where both tensors are whole, and may differ in shape.
Link private_whole_source_of(const Rewriter& rewriter, const Link& reader, size_t input, std::string_view op);

/// A tensor as the call at `step` reads it.
struct Reading {
  int step = -1;
  Tensor tensor = {};
};

/// The copy that made a tensor which covers its storage, if it changed neither dtype nor shape.
Link plain_copy_behind(const Rewriter& rewriter, const Reading& reading);

/// `view` and `from` each cover the same storage. This gives the elements of `to`, which has the shape of `from`, in
/// the arrangement of `view`; or nothing, if no strides do that.
std::optional<Tensor> same_elements(const Tensor& view, const Tensor& from, const Tensor& to);

}  // namespace kiln::detail
