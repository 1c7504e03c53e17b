#include "copy/channels_last.h"
#include "copy/elements.h"
#include "kiln/detail/expands_to.h"
#include "kiln/detail/tensor_access.h"
#include "kiln/detail/writes.h"
#include "kiln/kernel.h"

namespace kiln {
namespace {

struct CopyAttrs {
  DType dtype = DType::f32;  // unless it `keeps_dtype`
  bool keeps_dtype = false;
  bool contiguous = false;      // else it keeps the source's order of dimensions
  bool channels_last = false;   // likewise
  bool was_contiguous = false;  // then the gradient is laid out so too, as the ops before this one would want
};

void infer_copy(Call& call) {
  const Tensor& x = call.input(0);
  const auto& attrs = call.attrs<CopyAttrs>();
  const DType dtype = attrs.keeps_dtype ? x.dtype() : attrs.dtype;
  if (attrs.channels_last) return call.add_output(x.shape(), dtype, detail::channels_last_strides(x.shape()));
  call.add_output(x.shape(), dtype, attrs.contiguous ? contiguous_strides(x.shape()) : strides_like(x.shape(), x));
}

std::vector<Sample> copy_samples() {
  std::vector<Sample> samples = elementwise_samples(1, -2, 2);
  for (Sample& sample : samples) sample.attrs = CopyAttrs{.keeps_dtype = true, .contiguous = true};
  samples.push_back({{randn({2, 9}, {DType::f64})}, CopyAttrs{DType::f64}});
  samples.push_back({{tensor<double>({-1.5, 0, 0.25, 7})}, CopyAttrs{DType::i32}});
  samples.push_back({{tensor<uint8_t>({0, 1, 128, 254, 255})}, CopyAttrs{DType::f32}});
  return samples;
}

const Op& copy_op = define_op({
    .name = "copy",
    .infer = infer_copy,
    .kernels =
        detail::copying_kernels([](const Call& call) { detail::copy_elements(call, call.output(), call.input(0)); }),
    .backward = [](const Backward& b) -> TensorList {  // the tape casts it back
      return {b.attrs<CopyAttrs>().was_contiguous ? b.grad().contiguous() : b.grad()};
    },
    .elementwise = true,
    .samples = copy_samples,
});

}  // namespace

Tensor Tensor::to(DType dtype) const { return dtype == this->dtype() ? *this : copy_op({*this}, CopyAttrs{dtype}); }

Tensor Tensor::to(const LikeOptions& options) const { return to(options.or_those_of(*this)); }

Tensor detail::to_channels_last(const Tensor& x, DType dtype) {
  if (has_channels_last(x)) return x.to(dtype);
  return copy_op({x}, CopyAttrs{.dtype = dtype, .channels_last = true, .was_contiguous = x.is_contiguous()});
}

Tensor Tensor::contiguous() const { return is_contiguous() ? *this : clone(); }

Tensor Tensor::clone() const { return copy_op({*this}, CopyAttrs{.keeps_dtype = true, .contiguous = true}); }

Tensor to_channels_last(const Tensor& input) {
  require_in("to_channels_last", input.rank() == 4, "needs images [N, C, H, W] but got ", input.shape());
  if (input.size(1) != 1 || input.stride(1) == 1) return detail::to_channels_last(input, input.dtype());
  // One channel needs no copy, but its stride of 1 tells a convolution which layout to write.
  return input.contiguous().view({input.size(0), input.size(2), input.size(3), 1}).permute({0, 3, 1, 2});
}

const Tensor& Tensor::copy_(const Tensor& source) const {
  require_in("copy_", detail::expands_to(source.shape(), shape()), "the source ", source.shape(),
             " does not broadcast to the destination ", shape());
  const Tensor local = (is_floating(dtype()) || !source.requires_grad() ? source : source.detach()).to(device());
  const Tensor value = local.shape() == shape() ? local : local.expand(shape());
  const auto write = [&] { copy_op.into(*this, {value}, CopyAttrs{dtype()}); };
  detail::is_recorded_write(*this, value) ? detail::record_write("copy_", *this, {value}, write) : write();
  return *this;
}

namespace {

/// The tensor that an assignment to the result of a call writes: that result, or a new gradient where there was none.
template <class Write>
void write_assigned(const Tensor& target, const Write& write) {
  const auto* const absent = std::get_deleter<detail::AbsentGradient>(detail::TensorAccess::handle(target));
  if (absent == nullptr) return write(target);
  const Tensor leaf = detail::TensorAccess::wrap(absent->leaf.lock()), gradient = empty_like(leaf);
  write(gradient);
  leaf.set_grad(gradient);
}

}  // namespace

// NOLINTNEXTLINE(bugprone-unhandled-self-assignment): copy_ takes its own target
Tensor& Tensor::operator=(const Tensor& source) && {
  require(source.defined(), "an undefined tensor has no elements to assign. To drop a gradient, use set_grad({})");
  write_assigned(*this, [&](const Tensor& target) { target.copy_(source); });
  return *this;
}

void Tensor::assign_number(Scalar value) {
  write_assigned(*this, [&](const Tensor& target) { target.fill_(value); });
}

}  // namespace kiln
