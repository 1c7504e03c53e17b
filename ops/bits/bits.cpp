#include <algorithm>

#include "bits/functors.h"
#include "index/gather.h"
#include "kiln/kernel.h"

namespace kiln {
namespace {

void require_bits(const Call& call) {
  require(!is_floating(detail::common_dtype(call)), "needs integers or bools but got ", detail::common_dtype(call));
}

std::vector<Sample> bit_samples() {
  return {{{randint(-99, 99, {3, 7}), randint(-1, 66, {7})}},
          {{tensor<uint8_t>({0, 5, 255}), {}}, Numbers{{0, 3}}},
          {{rand({37}) < 0.5, rand({37}) < 0.5}},
          {{rand({37}) < 0.5, {}}, Numbers{{0, true}}},
          {{(rand({3, 40}) < 0.5).slice(1, 2), rand({38}) < 0.5}},
          {{tensor<bool>({false, true}, {2, 1}), tensor<bool>({false, true})}}};
}

/// Whether a call is on masks, of which the second may be a number.
bool is_on_masks(const Call& call) {
  const auto is_mask = [](const Tensor& x) { return !x.defined() || x.dtype() == DType::boolean; };
  return call.has_input(0) && is_mask(call.output()) && std::ranges::all_of(call.inputs(), is_mask);
}

/// Takes long runs of neighbours a byte at a time. The usual loop would widen each bool to 8 bytes.
template <class Functor>
void run_on_masks(const Call& call) {
  const detail::ElementwiseLoop loop = detail::loop_of(call, Functor::domain);
  const int64_t length = loop.sizes[0];
  const bool has_number = !call.has_input(1), number = has_number && loop.numbers[1].as<bool>();
  if (length < 16 || loop.out.strides[0] != 1 || loop.in[0].strides[0] != 1 ||
      (!has_number && loop.in[1].strides[0] != 1)) {
    return detail::run_on_cpu<Functor>(loop);
  }
  const auto apply = [](uint8_t x, uint8_t y) { return static_cast<uint8_t>(Functor::template apply<int64_t>(x, y)); };
  parallel_for(loop.count, 8 * parallel_grain, [&](int64_t begin, int64_t end) {
    for (int64_t run = begin / length; run * length < end; ++run) {
      const int64_t first = std::max<int64_t>(begin - run * length, 0),
                    count = std::min(end - run * length, length) - first;
      const auto start = [&](const detail::LoopArray& array) {
        return static_cast<uint8_t*>(array.data) + detail::start_of_run(loop, array, run) + first;
      };
      const uint8_t* const a = start(loop.in[0]);
      if (has_number) {
        std::transform(a, a + count, start(loop.out), [=](uint8_t x) { return apply(x, number); });
      } else {
        std::transform(a, a + count, start(loop.in[1]), start(loop.out), apply);
      }
    }
  });
}

template <class Functor>
const Op& define_bitwise(const char* name, const std::vector<Kernel>& kernels = {}) {
  return define_elementwise<Functor>(
      {.name = name, .infer = require_bits, .kernels = kernels, .constant_inputs = {0, 1}, .samples = bit_samples});
}

template <class Functor>
const Op& define_logical(const char* name) {
  return define_bitwise<Functor>(name, {{.name = "masks",
                                         .priority = 1,
                                         .strided = true,
                                         .accepts = is_on_masks,
                                         .run = run_on_masks<Functor>,
                                         .may_fuse = true}});
}

const Op& and_op = define_logical<functors::BitwiseAnd>("bitwise_and");
const Op& or_op = define_logical<functors::BitwiseOr>("bitwise_or");
const Op& xor_op = define_logical<functors::BitwiseXor>("bitwise_xor");
const Op& left_shift_op = define_bitwise<functors::BitwiseLeftShift>("bitwise_left_shift");
const Op& right_shift_op = define_bitwise<functors::BitwiseRightShift>("bitwise_right_shift");

}  // namespace

Tensor bitwise_and(const Operand& x, const Operand& other) { return apply_elementwise(and_op, {x, other}); }
Tensor bitwise_or(const Operand& x, const Operand& other) { return apply_elementwise(or_op, {x, other}); }
Tensor bitwise_xor(const Operand& x, const Operand& other) { return apply_elementwise(xor_op, {x, other}); }

Tensor bitwise_not(const Tensor& x) {
  require_in("bitwise_not", !is_floating(x.dtype()), "needs integers or bools but got ", x.dtype());
  return x.dtype() == DType::boolean ? x ^ true : x ^ -1;
}

Tensor bitwise_left_shift(const Operand& x, const Operand& other) {
  return apply_elementwise(left_shift_op, {x, other});
}

Tensor bitwise_right_shift(const Operand& x, const Operand& other) {
  return apply_elementwise(right_shift_op, {x, other});
}

}  // namespace kiln
