#include "keys/keyed_elements.h"

#include <cstring>

#include "kiln/detail/index_ops.h"
#include "kiln/detail/tensor_access.h"
#include "kiln/detail/writes.h"
#include "kiln/kernel.h"

namespace kiln {
namespace {

using detail::first_key_input;
using detail::KeyAttrs;
using detail::KeyedElements;

/// A tensor of this shape as [outer, indexed, inner].
Shape around_keys(const Shape& shape, int first_dim, size_t key_count) {
  const int end = first_dim + static_cast<int>(key_count);
  return {shape.slice(0, first_dim).numel(), shape.slice(first_dim, end).numel(),
          shape.slice(end, shape.rank()).numel()};
}

Shape picked_shape(const Call& call) {
  const int first_dim = call.attrs<KeyAttrs>().first_dim;
  const int64_t entries = call.input(first_key_input).numel();
  const size_t key_count = call.inputs().size() - first_key_input;
  require(first_dim >= 0 && first_dim + static_cast<int>(key_count) <= call.input(0).rank(), "too many indices for ",
          call.input(0).shape());
  for (size_t i = first_key_input; i < call.inputs().size(); ++i) {
    require(call.input(i).dtype() == DType::i64 && call.input(i).shape() == Shape{entries},
            "the indices must be i64 vectors of one length, but one is ", call.input(i).dtype(), ' ',
            call.input(i).shape());
  }
  Shape shape = around_keys(call.input(0).shape(), first_dim, key_count);
  shape[1] = entries;
  return shape;
}

/// Copies rows `begin` to `end` of the picked elements out of input 0, or into it.
template <class Bits>
void move_keyed_rows(const Call& call, const KeyedElements& keyed, int64_t begin, int64_t end) {
  const bool writes = call.has_input(1), is_run = keyed.inner.is_one_run() && keyed.picked_strides[2] == 1;
  auto* const x = static_cast<Bits*>(call.input(0).raw_data());
  auto* const picked = static_cast<Bits*>((writes ? call.input(1) : call.output()).raw_data());
  const auto move = [&](Bits* element, Bits* other, size_t bytes) {
    std::memcpy(writes ? element : other, writes ? other : element, bytes);
  };
  for (int64_t outer = begin / keyed.entries; outer * keyed.entries < end; ++outer) {
    const int64_t first = outer * keyed.entries, start = keyed.outer.offset_of(outer);
    for (int64_t entry = std::max<int64_t>(begin - first, 0); entry < std::min(end - first, keyed.entries); ++entry) {
      Bits *const row = x + start + keyed.offset_of(entry), *const other =
                                                                picked + keyed.picked_offset(outer, entry, 0);
      if (is_run) move(row, other, keyed.inner.count * sizeof(Bits));
      for (int64_t i = 0; !is_run && i < keyed.inner.count; ++i)
        move(row + keyed.inner.offset_of(i), other + i * keyed.picked_strides[2], sizeof(Bits));
    }
  }
}

void read_on_cpu(const Call& call) {
  const KeyedElements keyed(call);
  parallel_for(keyed.outer.count * keyed.entries, grain_for(4 + keyed.inner.count), [&](int64_t begin, int64_t end) {
    with_bits(call.input(0).dtype(), [&]<class Bits>() { move_keyed_rows<Bits>(call, keyed, begin, end); });
  });
}

/// One thread takes all the entries of an outer place, in order.
void write_on_cpu(const Call& call) {
  const KeyedElements keyed(call);
  if (keyed.entries == 0) return;
  for (int64_t entry = 0; entry < keyed.entries; ++entry) keyed.offset_of(entry);  // throws before any write
  parallel_for(keyed.outer.count, grain_for(keyed.entries * keyed.inner.count), [&](int64_t begin, int64_t end) {
    with_bits(call.input(0).dtype(),
              [&]<class Bits>() { move_keyed_rows<Bits>(call, keyed, begin * keyed.entries, end * keyed.entries); });
  });
}

std::vector<Sample> keyed_samples(bool with_values) {
  const auto sample = [&](const Shape& shape, int first_dim, const TensorList& indices) {
    Shape picked = around_keys(shape, first_dim, indices.size());
    picked[1] = indices[0].numel();
    TensorList inputs = {randn(shape, {DType::f64}), with_values ? randn(picked, {DType::f64}) : Tensor()};
    inputs.insert(inputs.end(), indices.begin(), indices.end());
    return Sample{inputs, KeyAttrs{first_dim}};
  };
  return {sample({4, 2, 3}, 0, {tensor({3, 0, -1, 1, 3})}),
          sample({2, 2, 3, 2}, 2, {tensor({2, -3, 2}), tensor({1, 0, 1})}),
          sample({3, 2}, 0, {zeros({0}, {DType::i64})})};
}

Cost cost_of_keyed(const Call& call) {
  return {2 * static_cast<double>((call.has_input(1) ? call.input(1) : call.output()).nbytes())};
}

std::vector<Keep> kept_indices() {
  std::vector<Keep> keeps;
  keeps.reserve(max_rank);
  for (int i = 0; i < max_rank; ++i) keeps.push_back(keep_input(first_key_input + i));
  return keeps;
}

/// In a backward rule: the indices as one, into the flattened indexed dimensions, and the input's shape around those.
std::pair<Tensor, Shape> flat_key(const Backward& b, int first_dim) {
  Tensor places;
  size_t count = 0;
  for (; b.has_input(first_key_input + count); ++count) {
    const int64_t size = b.input_shape(0)[first_dim + static_cast<int64_t>(count)];
    const Tensor index = b.input(first_key_input + count) % std::max<int64_t>(size, 1);
    places = count == 0 ? index : places * size + index;
  }
  return {places, around_keys(b.input_shape(0), first_dim, count)};
}

TensorList read_backward(const Backward& b) {
  const auto [places, shape] = flat_key(b, b.attrs<KeyAttrs>().first_dim);
  return {detail::sort_and_add(b.grad(), places, {}, {1, 1, shape[1]}).view(b.input_shape(0))};
}

const Op& read_op = define_op({
    .name = "index",
    .infer =
        [](Call& call) {
          require(!call.has_input(1), "takes no values");
          call.add_output(picked_shape(call), call.input(0).dtype());
        },
    .kernels = {{.name = "strided", .strided = true, .run = read_on_cpu}},
    .keeps = kept_indices(),
    .backward = read_backward,
    .samples = [] { return keyed_samples(false); },
    .cost = cost_of_keyed,
});

void infer_write(Call& call) {
  const Tensor& values = call.input(1);
  require(values.shape() == picked_shape(call) && values.dtype() == call.input(0).dtype(), "the values must be ",
          call.input(0).dtype(), ' ', picked_shape(call), " but are ", values.dtype(), ' ', values.shape());
  call.will_write(0);
}

const Op& write_op = define_op({
    .name = "index_put_",
    .infer = infer_write,
    .kernels = {{.name = "strided", .strided = true, .run = write_on_cpu}},
    .samples = [] { return keyed_samples(true); },
    .cost = cost_of_keyed,
});

/// What was overwritten gets no gradient, be it an old element or a value whose index comes again.
TensorList write_backward(const Backward& b, int first_dim) {
  const auto [places, shape] = flat_key(b, first_dim);
  const Tensor grad = b.grad().reshape(shape);
  TensorList grads(2);
  if (b.needs(0)) {
    const Tensor rest = grad.clone();
    detail::write_keyed(rest, 1, {places}, zeros({}, grad.options()).expand(b.input_shape(1)));
    grads[0] = rest.view(b.input_shape(0));
  }
  if (b.needs(1)) {
    const Tensor entries = arange(places.numel(), places.options()).view({1, places.numel(), 1});
    const Tensor last_writers = empty({shape[1]}, places.options());
    detail::write_keyed(last_writers, 0, {places}, entries);
    grads[1] =
        where(detail::read_keyed(last_writers, 0, {places}) == entries, detail::read_keyed(grad, 1, {places}), 0);
  }
  return grads;
}

/// `operand`, or a copy if writing `x` could change it.
Tensor apart_from(const Tensor& x, const Tensor& operand) {
  const detail::Storage &written = detail::storage_of(x), &read = detail::storage_of(operand);
  return &written == &read || written.is_foreign() || read.is_foreign() ? operand.clone() : operand;
}

}  // namespace

Tensor detail::read_keyed(const Tensor& x, int first_dim, const TensorList& indices) {
  TensorList inputs = {x, {}};
  inputs.insert(inputs.end(), indices.begin(), indices.end());
  return read_op(std::move(inputs), KeyAttrs{first_dim});
}

void detail::write_keyed(const Tensor& x, int first_dim, const TensorList& indices, const Tensor& values) {
  TensorList inputs = {x, apart_from(x, values)};
  for (const Tensor& each : indices) inputs.push_back(apart_from(x, each));
  const auto write = [&] { write_op.call(inputs, KeyAttrs{first_dim}); };
  if (!is_recorded_write(x, values)) return write();
  const Tensor result = make_unallocated(x.shape(), contiguous_strides(x.shape()), x.dtype(), x.device());
  const auto rule = [first_dim](const Backward& b) { return write_backward(b, first_dim); };
  record_with_rules(write_op, inputs, result, {.name = {}, .keeps = kept_indices(), .backward = rule});
  record_write(write_op.name(), x, {result, true}, write);
}

}  // namespace kiln
