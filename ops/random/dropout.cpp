#include <kiln/kernel.h>

#include "kiln/detail/cpu_rows.h"
#include "kiln/detail/functor_source.h"
#include "random/batches.h"
#include "random/distributions.h"

namespace kiln {
namespace {

using detail::DropoutAttrs;

/// Each element takes one of a counter's four words.
constexpr int64_t dropout_batch = 4 * std::tuple_size_v<detail::BitsBatch>;

template <class T>
void drop_batch(T* to, const T* from, int64_t count, const detail::Drop<T>& drop, const detail::BitsBatch& batch) {
  detail::with_vectors_for<T>([&](auto /*bytes*/) {
    const auto* words = reinterpret_cast<const std::byte*>(batch.data());
    const detail::Drop<T> own = drop;  // which no store can change
    for (int64_t i = 0; i < count; ++i) {
      uint32_t word;
      std::memcpy(&word, words + i * sizeof(word), sizeof(word));
      to[i] = convert<T>(own(from[i], word));
    }
  });
}

void run_dropout(const Call& call) {
  const Tensor &x = call.input(0), &out = call.output();
  parallel_for(ceil_div(x.numel(), dropout_batch), grain_for(4 * dropout_batch), [&](int64_t begin, int64_t end) {
    const int64_t first = begin * dropout_batch, last = std::min(end * dropout_batch, x.numel());
    const size_t skipped = first * size_of(x.dtype());
    detail::drop_on_cpu(x.dtype(), static_cast<std::byte*>(out.raw_data()) + skipped,
                        static_cast<const std::byte*>(x.raw_data()) + skipped, first, 1, last - first,
                        call.attrs<DropoutAttrs>(), call.in<int64_t>(1));
  });
}

// The mask is a function of the draw, so the gradient is the same op again and no mask is stored.
const Op& dropout_op = define_op({
    .name = "dropout",
    .infer =
        [](Call& call) {
          const Tensor& x = call.input(0);
          require(is_floating(x.dtype()), "needs a floating dtype but got ", x.dtype());
          call.add_output(x.shape(), x.dtype());
        },
    .kernels = {{.name = "philox", .run = run_dropout, .may_fuse = true}},
    .keeps = {keep_input(1)},
    .backward = [](const Backward& b) -> TensorList {
      return {dropout_op({b.grad(), b.input(1)}, b.raw_attrs())};
    },
    .samples =
        [] {
          const auto sample = [](const Shape& shape, double p) {
            return Sample{{randn(shape, {.dtype = DType::f64}), Tensor()}, DropoutAttrs{{1, 2}, p}};
          };
          return std::vector<Sample>{sample({3, 7}, 0.3), sample({4}, 1), sample({}, 0.1), sample({0, 2}, 0.5)};
        },
});

}  // namespace

void detail::drop_on_cpu(DType dtype, void* to, const void* from, int64_t first, int64_t stride, int64_t count,
                         const DropoutAttrs& attrs, const int64_t* base) {
  RandomState state = attrs.state;
  if (base != nullptr) state = {state.seed + base[0], state.draw + base[1]};
  with_floating(dtype, [&]<class T>() {
    const Drop<T> drop(attrs.p);
    const Philox philox(state, nullptr);
    const int64_t singly = stride != 1 || count < 16 ? count : -first & 3;  // a batch starts at a multiple of 4
    for (int64_t i = 0; i < singly; ++i) {
      const auto place = static_cast<uint64_t>(first + i * stride);
      static_cast<T*>(to)[i] = convert<T>(drop(static_cast<const T*>(from)[i], philox(place / 4).word[place % 4]));
    }
    BitsBatch batch;
    for (int64_t done = singly; done < count; done += dropout_batch) {
      fill_batch(state, (first + done) / 4, batch);
      drop_batch(static_cast<T*>(to) + done, static_cast<const T*>(from) + done, std::min(dropout_batch, count - done),
                 drop, batch);
    }
  });
}

Tensor dropout(const Tensor& input, double p, bool training) {
  require_in("dropout", p >= 0 && p <= 1, "p must lie in [0, 1] but is ", p);
  if (!training || p == 0) return input;
  const Draw draw = next_draw(input.device());
  return dropout_op({input, draw.base}, DropoutAttrs{draw.state, p});
}

}  // namespace kiln
