// The gradient of a slice is zeros but for that slice. A loop over `x[t]` would so add up a whole tensor for each t.
#include <algorithm>
#include <numeric>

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

/// Slices along one dimension that lie apart, in their order.
using Layer = std::vector<Link>;

int64_t end_of(const Link& slice) { return slice_of(slice).start + slice_of(slice).length; }

/// It stops at one more than `most`.
std::vector<Layer> layers_of(std::vector<Link> slices, size_t most) {
  std::ranges::stable_sort(slices, {}, [](const Link& slice) { return slice_of(slice).start; });
  std::vector<Layer> layers;
  for (const Link& slice : slices) {
    const auto has_room = [&](const Layer& layer) {
      return slice_of(layer.back()).dim == slice_of(slice).dim && end_of(layer.back()) <= slice_of(slice).start;
    };
    const auto found = std::ranges::find_if(layers, has_room);
    (found != layers.end() ? *found : layers.emplace_back()).push_back(slice);
    if (layers.size() > most) break;
  }
  return layers;
}

Tensor joined(const Layer& layer, const Tensor& like) {
  const int dim = slice_of(layer.front()).dim;
  TensorList pieces;
  int64_t end = 0;
  const auto fill_up_to = [&](int64_t start) {
    if (start > end) pieces.push_back(zeros_like(like.slice(dim, end, start)));
  };
  for (const Link& slice : layer) {
    fill_up_to(slice_of(slice).start);
    pieces.push_back(slice->input(0));
    end = end_of(slice);
  }
  fill_up_to(like.size(dim));
  return cat(pieces, dim);
}

}  // namespace

// The earlier adds, and the slices' gradients, are then dead.
void join_slice_gradients(Rewriter& rewriter, const Link& add) {
  constexpr size_t fewest_slices = 4;  // fewer fuse with their adds
  constexpr size_t most_wholes = 8;    // all of them are in memory at the last add
  if (!is_plain_sum(add)) return;
  const Tensor total = add->output();
  if (is_plain_sum(link_at(rewriter, rewriter.only_reader(add.step, total).value_or(-1), "add"))) return;
  Addends addends = addends_of(rewriter, add).value_or(Addends());
  const std::vector<Layer> layers = layers_of(addends.slices, most_wholes);
  const auto is_long = [](const Layer& layer) { return layer.size() >= fewest_slices; };
  if (layers.size() + addends.others.size() > most_wholes || std::ranges::none_of(layers, is_long)) return;
  rewriter.replace({add.step}, {total}, [&]() -> TensorList {
    for (const Layer& layer : layers) addends.others.push_back(joined(layer, total));
    return {std::accumulate(addends.others.begin() + 1, addends.others.end(), addends.others.front())};
  });
}

}  // namespace kiln::detail
