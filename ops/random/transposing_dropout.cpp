#include "random/transposing_dropout.h"

#include "copy/channels_last.h"
#include "elementwise/each_index.h"
#include "kiln/kernel.h"

namespace kiln::detail {
namespace {

constexpr int side = transposing_dropout_side;

void infer(Call& call) {
  const Tensor& x = call.input(0);
  require(is_floating(x.dtype()), "needs a floating dtype but got ", x.dtype());
  require(x.rank() == 3 && x.size(1) % side == 0 && x.size(2) % side == 0,
          "needs [images, channels, pixels], the last two multiples of ", side, ", but got ", x.shape());
  if (call.has_input(2)) {
    const Tensor& y = call.input(2);
    require(y.shape() == x.shape() && y.dtype() == x.dtype(), "the relu's output is ", y.dtype(), " ", y.shape(),
            " but the input is ", x.dtype(), " ", x.shape());
  }
  const bool channels_last = call.attrs<TransposingDropoutAttrs>().to_channels_last;
  call.add_output(x.shape(), x.dtype(),
                  channels_last ? channels_last_strides(x.shape()) : contiguous_strides(x.shape()));
}

std::vector<Sample> samples() {
  const auto images = [](const Shape& shape) { return randn(shape, {.dtype = DType::f64}); };
  const DropoutAttrs dropout{{1, 2}, 0.3};
  const Tensor y = to_channels_last(randint(0, 2, {2, 4, 8}), DType::f64);
  return {{{detail::to_channels_last(images({2, 8, 20})), Tensor()}, TransposingDropoutAttrs{dropout, false, true}},
          {{images({2, 4, 8}), Tensor(), y}, TransposingDropoutAttrs{dropout, true, false}},
          {{images({0, 4, 4}), Tensor()}, TransposingDropoutAttrs{dropout, true, false}}};
}

TensorList reference(const TensorList& inputs, const Attrs& raw_attrs) {
  const auto& attrs = raw_attrs.as<TransposingDropoutAttrs>();
  const Tensor out = find_op("dropout")({attrs.applies_relu ? relu(inputs[0]) : inputs[0], inputs[1]}, attrs.dropout);
  return {inputs.size() > 2 && inputs[2].defined() ? find_op("relu_grad")({inputs[2], out}) : out};
}

const Op& op = define_op({
    .name = "transposing_dropout",
    .infer = infer,
    .kernels = {{.name = "squares", .strided = true, .run = each_index_on_cpu<DropSquare>}},
    .samples = samples,
    .reference = reference,
});

Tensor run(const Call& dropout, const Tensor& x, const Tensor& y, bool to_channels_last, bool applies_relu) {
  const Shape flat{x.size(0), x.size(1), x.size(2) * x.size(3)};
  const Tensor base = dropout.has_input(1) ? dropout.input(1) : Tensor();
  const TransposingDropoutAttrs attrs{dropout.attrs<DropoutAttrs>(), to_channels_last, applies_relu};
  return op({x.view(flat), base, y.defined() ? y.view(flat) : y}, attrs).view(x.shape());
}

}  // namespace

bool suits_transposing_dropout(const Tensor& images) {
  return is_channels_last(images) && !images.is_contiguous() && images.size(1) % side == 0 &&
         images.size(2) * images.size(3) % side == 0;
}

Tensor dropout_from_channels_last(const Call& dropout, const Tensor& x, bool applies_relu) {
  return run(dropout, x, {}, false, applies_relu);
}

Tensor dropout_to_channels_last(const Call& dropout, const Tensor& y) {
  return run(dropout, dropout.input(0), y, true, false);
}

}  // namespace kiln::detail
