#include <algorithm>

#include "index/task_buffers.h"
#include "kiln/kernel.h"
#include "topk/rank.h"

namespace kiln {
namespace {

using detail::TopkAttrs;

void infer_topk(Call& call) {
  const int64_t k = call.attrs<TopkAttrs>().k, length = call.input(0).size(-1);
  require(k >= 0 && k <= length, "k is ", k, " but must lie in [0, ", length, ']');
  Shape shape = call.input(0).shape();
  shape[-1] = k;
  call.add_output(shape, DType::i64);
}

template <class Rank>
detail::BufferedTasks rows_of(const Call& call) {
  const int64_t length = call.input(0).size(-1);
  return {call.input(0).numel() / length, 8 * length, length * sizeof(Rank)};
}

/// A rank's place in the order is the number of lesser ones. In a short row, counting them beats a sort's branches.
template <class Rank>
void select_by_counting(const Rank* ranks, int64_t length, int64_t k, int64_t* out) {
  int64_t unwanted = 0;
  for (int64_t i = 0; i < length; ++i) {
    int64_t lesser = 0;
    for (int64_t other = 0; other < length; ++other) lesser += ranks[other] < ranks[i] ? 1 : 0;
    *(lesser < k ? out + lesser : &unwanted) = i;
  }
}

/// Writes the indices of the least `k`, in order. While they are few, most others cost one comparison with the top of
/// their heap.
template <class Rank>
void select_least(Rank* ranks, int64_t length, int64_t k, int64_t* out) {
  if (length <= 32) return select_by_counting(ranks, length, k, out);
  if (k * 32 <= length) {
    std::partial_sort(ranks, ranks + k, ranks + length);
  } else {
    std::nth_element(ranks, ranks + k, ranks + length);
    std::sort(ranks, ranks + k);
  }
  std::transform(ranks, ranks + k, out, detail::index_of<Rank>);
}

template <class Rank>
void select_in_rows(const Call& call) {
  const TopkAttrs attrs = call.attrs<TopkAttrs>();
  const int64_t length = call.input(0).size(-1);
  auto* out = call.out<int64_t>();
  with_dtype(call.input(0).dtype(), [&]<class T>() {
    const T* all = call.in<T>(0);
    rows_of<Rank>(call).run(call, [=](int64_t row, void* buffer) {
      auto* ranks = static_cast<Rank*>(buffer);
      const T* values = all + row * length;
      for (int64_t i = 0, end = length; i < end; ++i) ranks[i] = detail::rank_of<Rank>(values[i], i, attrs.largest);
      select_least(ranks, length, attrs.k, out + row * attrs.k);
    });
  });
}

const Op& topk_op = define_op({
    .name = "topk_indices",
    .infer = infer_topk,
    .kernels =
        {{.name = "select",
          .scratch =
              [](const Call& call) {
                return detail::with_rank(call, [&]<class Rank>() { return rows_of<Rank>(call).scratch_bytes(); });
              },
          .run = [](const Call& call) { detail::with_rank(call, [&]<class Rank>() { select_in_rows<Rank>(call); }); }}},
    .samples = []() -> std::vector<Sample> {
      return {{{randn({2, 3, 7}, {DType::f64})}, TopkAttrs{3, true}},
              {{randn({2, 9001}, {DType::f64})}, TopkAttrs{5, false}},
              {{randint(-9, 9, {1100}, {DType::i32})}, TopkAttrs{1100, true}}};
    },
});

Tensor best_indices(const Tensor& x, int dim, const TopkAttrs& attrs) {
  return topk_op({x.detach().transpose(dim, -1)}, attrs).transpose(dim, -1).contiguous();
}

}  // namespace

ValuesAndIndices topk(const Tensor& x, int64_t k, const TopkOptions& options) {
  const int dim = wrap_dim("topk", options.dim, x.rank());
  if (x.rank() == 0) {
    const auto [values, indices] = topk(x.view({1}), k);
    return k == 0 ? ValuesAndIndices{values, indices} : ValuesAndIndices{values.view({}), indices.view({})};
  }
  require_in("topk", k >= 0 && k <= x.shape()[dim], "k is ", k, " but dimension ", dim, " of ", x.shape(), " has ",
             x.shape()[dim], " entries");
  const Tensor indices = best_indices(x, dim, {k, options.largest});
  return {gather(x, dim, indices), indices};
}

Tensor argsort(const Tensor& x, const SortOptions& options) {
  const int dim = wrap_dim("argsort", options.dim, x.rank());
  if (x.rank() == 0) return zeros({}, {DType::i64, x.device()});
  return best_indices(x, dim, {x.shape()[dim], options.descending});
}

ValuesAndIndices sort(const Tensor& x, const SortOptions& options) {
  const int dim = wrap_dim("sort", options.dim, x.rank());
  const Tensor indices = argsort(x, options);
  return {gather(x, dim, indices), indices};
}

}  // namespace kiln
