#include "multinomial/multinomial.h"

#include "kiln/kernel.h"

namespace kiln {
namespace {

using detail::MultinomialAttrs;

void infer_scores(Call& call) {
  const Tensor& weights = call.input(0);
  require(is_floating(weights.dtype()), "needs a floating dtype but got ", weights.dtype());
  call.add_output(weights.shape(), call.attrs<MultinomialAttrs>().distinct ? DType::f64 : DType::i64);
}

void score_rows(const Call& call) {
  const Tensor& weights = call.input(0);
  with_floating(weights.dtype(), [&]<class T>() {
    parallel_for(weights.numel() / weights.size(-1), grain_for(16 * weights.size(-1)), [&](int64_t begin, int64_t end) {
      const detail::Scorer<T> scorer(call);  // here, so that the stores cannot alias it
      for (int64_t row = begin; row < end; ++row) scorer.write(row, 0, 1, scorer.survey(row, 0, 1));
    });
  });
}

const Op& scores_op = define_op({
    .name = "multinomial_scores",
    .infer = infer_scores,
    .kernels = {{.name = "rows", .run = score_rows}},
    .samples =
        [] {
          const auto sample = [](const Shape& shape, bool distinct) {
            const Tensor weights = randint(0, 4, shape, {DType::f64});
            weights.slice(-1, 0, 2).fill_(0.5);
            return Sample{{weights, Tensor()}, MultinomialAttrs{{1, 2}, 2, distinct}};
          };
          return std::vector<Sample>{sample({3, 7}, true), sample({2, 301}, false)};
        },
});

void infer_search(Call& call) {
  const Tensor& sums = call.input(0);
  require(sums.dtype() == DType::i64 && sums.size(-1) > 0, "needs rows of i64 sums but got ", sums.dtype(), ' ',
          sums.shape());
  Shape shape = sums.shape();
  shape[-1] = call.attrs<MultinomialAttrs>().samples;
  call.add_output(shape, DType::i64);
}

void search_rows(const Call& call) {
  const detail::ShareSearch search(call);
  auto* out = call.out<int64_t>();
  parallel_for(call.output().numel(), grain_for(64), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) out[i] = search(i);
  });
}

const Op& search_op = define_op({
    .name = "multinomial_search",
    .infer = infer_search,
    .kernels = {{.name = "bisect", .run = search_rows}},
    .samples = []() -> std::vector<Sample> {
      return {{{tensor<int64_t>({0, 3, 3, 4, 5, 6, 9, 9}, {2, 4}), Tensor()}, MultinomialAttrs{{1, 2}, 150, false}}};
    },
});

}  // namespace

Tensor multinomial(const Tensor& x, int64_t num_samples, const MultinomialOptions& options) {
  require_in("multinomial", is_floating(x.dtype()) && (x.rank() == 1 || x.rank() == 2) && x.size(-1) > 0,
             "needs floating weights [C] or [N, C], with at least one class, but got ", x.dtype(), ' ', x.shape());
  require_in("multinomial", num_samples > 0, "num_samples must be positive but is ", num_samples);
  require_in("multinomial", options.replacement || num_samples <= x.size(-1), "cannot draw ", num_samples, " of ",
             x.size(-1), " classes without replacement");
  const Draw draw = next_draw(x.device());
  const MultinomialAttrs attrs{draw.state, num_samples, !options.replacement && num_samples > 1};
  const Tensor scores = scores_op({x.detach(), draw.base}, attrs);
  return attrs.distinct ? topk(scores, num_samples).indices : search_op({cumsum(scores, -1), draw.base}, attrs);
}

}  // namespace kiln
