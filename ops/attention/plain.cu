// The two ops for any dtype, size and strides, with a warp for each row of a result. These kernels are simple and slow:
// `scaled_dot_product_attention` prefers the composed path to them.
#include "attention/attention.h"
#include "attention/dropout_bits.h"

namespace kiln::attention {
namespace {

constexpr int warps = 4;

__device__ int lane() { return static_cast<int>(threadIdx.x % cuda::warp_size); }

/// Calls `body(head, row)` for this warp's share of `length` rows in each head.
template <class Body>
__device__ void for_each_row(const Problem& p, int64_t length, const Body& body) {
  for (int64_t row = cuda::thread_index() / cuda::warp_size; row < p.batch * p.heads * length;
       row += cuda::thread_count() / cuda::warp_size) {
    body(p.head(row / length), row % length);
  }
}

__device__ bool is_filled(const Problem& p, Head head, int64_t i, int64_t j) {
  return p.mask.exists() && !p.mask.of<const bool>(head)(i, j);
}

__device__ bool is_dropped(const Problem& p, Head head, int64_t i, int64_t j) {
  return p.kept.exists() && (p.kept.of<const BitsWord>(head)(i, j / word_bits) >> j % word_bits & 1U) == 0;
}

template <class T>
__device__ __noinline__ Compute<T> dot(Matrix<const T> a, int64_t i, Matrix<const T> b, int64_t j, int64_t size) {
  using C = Compute<T>;
  C sum = 0;
#pragma unroll 1
  for (int64_t c = 0; c < size; ++c) sum += convert<C>(a(i, c)) * convert<C>(b(j, c));
  return sum;
}

template <class T>
__device__ __noinline__ Compute<T> score(const Problem& p, Head head, int64_t i, int64_t j) {
  using C = Compute<T>;
  if (j < p.key_begin(i) || j >= p.key_end(i)) return -math::infinity<C>();
  const C product = dot(p.query.of<const T>(head), i, p.key.of<const T>(p.key_head(head)), j, p.head_size);
  const C masked = is_filled(p, head, i, j) ? static_cast<C>(p.fill) : product * static_cast<C>(p.scale);
  return p.bias.exists() ? masked + p.bias.read<T>(head, i, j) : masked;
}

/// Sets a row of `to` to the sum of `weight(j)` times row j of `from`. Each lane finds one of 32 weights at a time.
template <class T, class Weight>
__device__ void sum_rows(const Matrix<T>& to, int64_t row, const Matrix<const T>& from, int64_t count, int64_t columns,
                         const Weight& weight) {
  using C = Compute<T>;
  for (int64_t first_column = 0; first_column < columns; first_column += cuda::warp_size) {
    const int64_t column = first_column + lane();
    C sum = 0;
    for (int64_t first = 0; first < count; first += cuda::warp_size) {
      const C own = first + lane() < count ? weight(first + lane()) : C{0};
#pragma unroll 1
      for (int i = 0; i < cuda::warp_size && first + i < count; ++i) {
        const C factor = __shfl_sync(0xFFFFFFFFU, own, i);
        if (column < columns) sum += factor * convert<C>(from(first + i, column));
      }
    }
    if (column < columns) to(row, column) = convert<T>(sum);
  }
}

template <class T>
__global__ void attend(const __grid_constant__ Problem p) {
  using C = Compute<T>;
  for_each_row(p, p.queries, [&](Head head, int64_t i) {
    C top = -math::infinity<C>(), total = 0;
    for (int64_t j = lane(); j < p.keys; j += cuda::warp_size) top = rows::Larger{}(top, score<T>(p, head, i, j));
    top = cuda::warp_reduce(top, rows::Larger{});
    const auto power = [&](int64_t j) { return probability(score<T>(p, head, i, j) - shift_for(top)); };
    for (int64_t j = lane(); j < p.keys; j += cuda::warp_size) total += power(j);
    const RowEnd end(p, top, cuda::warp_reduce(total));
    if (lane() == 0) end.write(p.log_sum.of<C>(head), i);
    sum_rows(p.out.of<T>(head), i, p.value.of<const T>(p.key_head(head)), p.keys, p.value_size,
             [&](int64_t j) { return (is_dropped(p, head, i, j) ? C{0} : power(j)) * end.factor; });
  });
}

template <class T>
__device__ __noinline__ Compute<T> weight(const Problem& p, Head head, int64_t i, int64_t j) {
  using C = Compute<T>;
  return probability((score<T>(p, head, i, j) - p.log_sum.read<C>(head, i, 1)) - p.log_sum.read<C>(head, i, 0));
}

template <class C>
__device__ C dropout_factor(const Problem& p, Head head, int64_t i, int64_t j) {
  return is_dropped(p, head, i, j) ? C{0} : static_cast<C>(p.kept_scale);
}

template <class T>
__device__ __noinline__ Compute<T> dscore(const Problem& p, Head head, int64_t i, int64_t j) {
  using C = Compute<T>;
  const Matrix<const T> dout = p.dout.of<const T>(head);
  const C dweight = dot(dout, i, p.value.of<const T>(p.key_head(head)), j, p.value_size);
  const C out_dot = dot(dout, i, p.out.of<const T>(head), i, p.value_size);
  return weight<T>(p, head, i, j) * (dropout_factor<C>(p, head, i, j) * dweight - out_dot);
}

/// The gradient of the dot product of query i and key j.
template <class T>
__device__ Compute<T> slope(const Problem& p, Head head, int64_t i, int64_t j) {
  return is_filled(p, head, i, j) ? 0 : static_cast<Compute<T>>(p.scale) * dscore<T>(p, head, i, j);
}

template <class T>
__global__ void attend_backward(const __grid_constant__ Problem p) {
  using C = Compute<T>;
  for_each_row(p, p.queries, [&](Head head, int64_t i) {
    sum_rows(p.dquery.of<T>(head), i, p.key.of<const T>(p.key_head(head)), p.keys, p.head_size,
             [&](int64_t j) { return slope<T>(p, head, i, j); });
    for (int64_t j = lane(); p.dscores.exists() && j < p.keys; j += cuda::warp_size)
      p.dscores.of<C>(head)(i, j) = dscore<T>(p, head, i, j);
  });
  for_each_row(p, p.keys, [&](Head head, int64_t j) {
    sum_rows(p.dkey.of<T>(head), j, p.query.of<const T>(head), p.queries, p.head_size,
             [&](int64_t i) { return slope<T>(p, head, i, j); });
    sum_rows(p.dvalue.of<T>(head), j, p.dout.of<const T>(head), p.queries, p.value_size,
             [&](int64_t i) { return dropout_factor<C>(p, head, i, j) * weight<T>(p, head, i, j); });
  });
}

template <bool IsGrad>
void run(const Call& call) {
  const Problem p = problem_of(call);
  const int64_t rows = p.batch * p.heads * std::max(p.queries, IsGrad ? p.keys : 0);
  with_floating(p.query.dtype, [&]<class T>() {
    cuda::launch(call, IsGrad ? attend_backward<T> : attend<T>,
                 {cuda::blocks_for(rows, warps), warps * cuda::warp_size}, p);
  });
}

const Kernel& forward_kernel =
    add_kernel("attention",
               {.name = "plain", .device = DeviceType::cuda, .strided = true, .run = run<false>, .may_overlap = true});
const Kernel& grad_kernel =
    add_kernel("attention_grad",
               {.name = "plain", .device = DeviceType::cuda, .strided = true, .run = run<true>, .may_overlap = true});

}  // namespace
}  // namespace kiln::attention
