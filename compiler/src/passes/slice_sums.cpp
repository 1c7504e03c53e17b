// The gradient of a slice is zeros but for that slice. A loop over `x[t]` would so add up a whole tensor for each t.
#include <algorithm>

#include "kiln/detail/op_attrs.h"
#include "kiln/ops.h"
#include "passes.h"

namespace kiln::detail {
namespace {

bool is_plain_sum(const Link& add) {
  const auto is_like_result = [&](const Tensor& input) {
    return input.defined() && input.shape() == add->output().shape() && input.dtype() == add->output().dtype();
  };
  return add && std::ranges::all_of(add->inputs(), is_like_result) && !shares_storage(add->input(0), add->input(1));
}

const SliceAttrs& slice_of(const Link& gradient) { return gradient->attrs<SliceAttrs>(); }

/// What a tree of adds sums up.
struct Addends {
  std::vector<Link> slices;  // gradients of slices with no gaps
  TensorList others;
};

/// Nothing if one changes before the last add.
std::optional<Addends> addends_of(const Rewriter& rewriter, const Link& last) {
  Addends addends;
  for (std::vector<Link> adds{last}; !adds.empty();) {
    const Link add = adds.back();
    adds.pop_back();
    for (size_t i = 0; i < 2; ++i) {
      const Link inner = private_source_of(rewriter, add, i, "add"), slice = source_of(rewriter, add, i, "slice_grad");
      if (is_plain_sum(inner)) {
        adds.push_back(inner);
      } else if (!rewriter.is_unchanged(add->input(i), add.step - 1, last.step)) {
        return {};
      } else if (slice && slice_of(slice).step == 1 && slice_of(slice).length > 0 &&
                 rewriter.is_unchanged(slice->input(0), slice.step - 1, last.step)) {
        addends.slices.push_back(slice);
      } else {
        addends.others.push_back(add->input(i));
      }
    }
  }
  return addends;
}

/// Leaves slices that lie apart, in their order. The thinnest go first, since they waste most.
void keep_slices_apart(Addends& addends) {
  std::ranges::stable_sort(addends.slices, {}, [](const Link& slice) { return slice->input(0).numel(); });
  std::vector<Link> kept;
  for (const Link& slice : addends.slices) {
    const auto clashes = [&own = slice_of(slice)](const SliceAttrs& other) {
      return other.dim != own.dim || (other.start < own.start + own.length && own.start < other.start + other.length);
    };
    std::ranges::any_of(kept, clashes, slice_of) ? addends.others.push_back(slice->output()) : kept.push_back(slice);
  }
  std::ranges::sort(kept, {}, [](const Link& slice) { return slice_of(slice).start; });
  addends.slices = std::move(kept);
}

}  // namespace

// The earlier adds and the gradients are then dead.
void join_slice_gradients(Rewriter& rewriter, const Link& add) {
  constexpr size_t fewest = 4;  // fewer fuse with their adds
  if (!is_plain_sum(add)) return;
  const Tensor total = add->output();
  if (is_plain_sum(link_at(rewriter, rewriter.only_reader(add.step, total).value_or(-1), "add"))) return;
  Addends addends = addends_of(rewriter, add).value_or(Addends());
  keep_slices_apart(addends);
  if (addends.slices.size() < fewest) return;
  rewriter.replace({add.step}, {total}, [&]() -> TensorList {
    const int dim = slice_of(addends.slices.front()).dim;
    TensorList pieces;
    int64_t end = 0;
    const auto fill_up_to = [&](int64_t start) {
      if (start > end) pieces.push_back(zeros_like(total.slice(dim, end, start)));
    };
    for (const Link& slice : addends.slices) {
      fill_up_to(slice_of(slice).start);
      pieces.push_back(slice->input(0));
      end = slice_of(slice).start + slice_of(slice).length;
    }
    fill_up_to(total.size(dim));
    Tensor result = cat(pieces, dim);
    for (const Tensor& other : addends.others) result = result + other;
    return {result};
  });
}

}  // namespace kiln::detail
