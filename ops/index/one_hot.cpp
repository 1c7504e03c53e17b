#include <algorithm>

#include "kiln/kernel.h"

namespace kiln {
namespace {

struct OneHotAttrs {
  int64_t classes;
};

void infer_one_hot(Call& call) {
  const Tensor& indices = call.input(0);
  const int64_t classes = call.attrs<OneHotAttrs>().classes;
  require(indices.dtype() == DType::i64, "indices must be i64 or i32 but are ", indices.dtype());
  require(classes > 0, "num_classes must be positive but is ", classes);
  Shape shape = indices.shape();
  shape.push_back(classes);
  call.add_output(shape, DType::i64);
}

void write_rows(const Call& call) {
  const int64_t classes = call.output().size(-1);
  const auto* indices = call.in<int64_t>(0);
  auto* out = call.out<int64_t>();
  parallel_for(call.input(0).numel(), grain_for(classes), [&](int64_t begin, int64_t end) {
    std::fill(out + begin * classes, out + end * classes, 0);
    for (int64_t i = begin; i < end; ++i) {
      if (indices[i] < 0 || indices[i] >= classes) IndexError(call, "index").report(indices[i], i, classes);
      out[i * classes + indices[i]] = 1;
    }
  });
}

const Op& one_hot_op = define_op({
    .name = "one_hot",
    .infer = infer_one_hot,
    .kernels = {{.name = "rows", .run = write_rows, .may_fuse = true}},
    .samples = []() -> std::vector<Sample> {
      return {{{randint(0, 7, {5, 9})}, OneHotAttrs{7}}, {{randint(0, 1, {})}, OneHotAttrs{1}}};
    },
    .reference = [](const TensorList& inputs, const Attrs& attrs) -> TensorList {
      return {(inputs[0].unsqueeze(-1) == arange(attrs.as<OneHotAttrs>().classes)).to(DType::i64)};
    },
});

}  // namespace

Tensor one_hot(const Tensor& input, int64_t num_classes) {
  return one_hot_op({input.dtype() == DType::i32 ? input.to(DType::i64) : input}, OneHotAttrs{num_classes});
}

}  // namespace kiln
