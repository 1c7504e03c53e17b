#include <algorithm>

#include "attention/attention.h"

namespace kiln::attention {
namespace {

Heads heads_of(const TensorList& list, size_t index) {
  if (index >= list.size() || !list[index].defined()) return {};
  const Tensor& x = list[index];
  Heads heads{.data = x.raw_data(), .dtype = x.dtype()};
  // The stride of a lone row is arbitrary, and would misalign the addresses of the padding after it.
  for (int dim = 0; dim < 4; ++dim) heads.strides[dim] = x.size(dim) > 1 ? x.stride(dim) : 0;
  return heads;
}

}  // namespace

Problem problem_of(const Call& call) {
  const TensorList &in = call.inputs(), &out = call.outputs(), none;
  const bool is_grad = in.size() > Slot::dout;
  const TensorList& grads = is_grad ? out : none;
  const Tensor &query = in[Slot::query], &value = in[Slot::value];
  const auto& attributes = call.attrs<Attributes>();
  const Reach reach(attributes, query.size(2), value.size(2));
  return {.query = heads_of(in, Slot::query),
          .key = heads_of(in, Slot::key),
          .value = heads_of(in, Slot::value),
          .mask = heads_of(in, Slot::mask),
          .bias = heads_of(in, Slot::bias),
          .kept = heads_of(in, Slot::kept),
          .out = is_grad ? heads_of(in, Slot::out) : heads_of(out, 0),
          .log_sum = is_grad ? heads_of(in, Slot::log_sum) : heads_of(out, 1),
          .dout = heads_of(in, Slot::dout),
          .dquery = heads_of(grads, Slot::dquery),
          .dkey = heads_of(grads, Slot::dkey),
          .dvalue = heads_of(grads, Slot::dvalue),
          .dscores = heads_of(grads, Slot::dscores),
          .batch = query.size(0),
          .heads = query.size(1),
          .queries = query.size(2),
          .keys = value.size(2),
          .head_size = query.size(3),
          .value_size = value.size(3),
          .group = static_cast<unsigned>(query.size(1) / std::max<int64_t>(value.size(1), 1)),
          .before = reach.before,
          .after = reach.after,
          .scale = attributes.scale,
          .kept_scale = kept_scale(attributes),
          .fill = attributes.fill,
          .blind_result = attributes.blind_result};
}

bool fits_matrix_units(const Tensor& query, const Tensor& value) {
  constexpr int64_t most_rows = int64_t{1} << 30;  // so that rows and blocks are counted in 32 bits
  const auto fits = [&](const Tensor& x) {
    const int64_t size = x.size(-1);
    return x.numel() > 0 && x.numel() / size < most_rows && size <= 128 && size * size_of(x.dtype()) % 16 == 0;
  };
  const bool is_narrow = size_of(query.dtype()) == 2 || (query.dtype() == DType::f32 && allow_tf32());
  return is_narrow && fits(query) && fits(value) && has_matrix_units(query.device());
}

bool has_aligned_rows(const Tensor& x) {
  for (int dim = 0; dim + 1 < x.rank(); ++dim) {
    if (x.size(dim) > 1 && x.stride(dim) * size_of(x.dtype()) % 16 != 0) return false;
  }
  return x.stride(-1) == 1 && is_aligned(x, 16);
}

bool matrix_units_accept(const Call& call) {
  for (const size_t slot : {Slot::query, Slot::key, Slot::value, Slot::out, Slot::dout}) {
    if (call.has_input(slot) && !has_aligned_rows(call.input(slot))) return false;
  }
  for (const size_t slot : {Slot::mask, Slot::bias}) {  // places in one head of these are counted in 32 bits
    const auto span = [&](int dim) { return (call.input(slot).size(dim) - 1) * call.input(slot).stride(dim); };
    if (call.has_input(slot) && span(2) + span(3) > int64_t{UINT32_MAX}) return false;
  }
  return fits_matrix_units(call.input(Slot::query), call.input(Slot::value));
}

}  // namespace kiln::attention
