// A team of threads within a warp takes a segment of a line, one element for each thread at a time. A step maps y to
// a * y + b, and two such maps make a third. So each thread joins its own with those of the threads before it, and
// applies the result to what the team carries. As on the CPU that is in f64: factors near 1 round one way in f32.
#include <bit>

#include "cumsum/segments.h"

namespace kiln::scan {
namespace {

constexpr int recurrence_threads = 128;

template <class T>
using Carry = std::conditional_t<std::is_integral_v<T>, int64_t, double>;

/// Without `y`, it writes each segment's map to `factors` and `ends`. With it, a segment starts from the `ends` of the
/// one before. A thread reads an element before it writes it, so `y` may be `a` or `b`.
template <class T>
__global__ void __launch_bounds__(recurrence_threads)
    recurrence_kernel(Segments all, cuda::Divider by_inner, cuda::Divider by_parts, int lanes, const T* a, const T* b,
                      T* y, Carry<T>* factors, Carry<T>* ends) {
  using C = Carry<T>;
  const int lane = static_cast<int>(threadIdx.x) & (lanes - 1);
  const int64_t team = cuda::thread_index() >> (__ffs(lanes) - 1), inner = all.extent.inner;
  const auto [line, column] = by_inner(team);
  const auto [sample, part] = by_parts(line);
  const Segment segment = team < all.count() ? all.at(sample, part, column) : Segment{0, 0, 0, -1};
  C carry = y != nullptr && segment.previous >= 0 ? ends[segment.previous] : b != nullptr ? 0 : 1, product = 1;
  const auto place_of = [&](int64_t i) { return segment.start + (all.reverse ? segment.size - 1 - i : i) * inner; };
  for (int64_t first = 0; first < all.length; first += 4 * lanes) {
    C own_factors[4], own_terms[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int64_t i = first + j * lanes + lane;
      own_factors[j] = i < segment.size ? convert<C>(a[place_of(i)]) : 1;
      own_terms[j] = i < segment.size && b != nullptr ? convert<C>(b[place_of(i)]) : 0;
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (first + j * lanes >= all.length) break;
      C factor = own_factors[j], term = own_terms[j];
#pragma unroll 1
      for (int distance = 1; distance < lanes; distance *= 2) {
        const C earlier_factor = __shfl_up_sync(~0U, factor, distance, lanes);
        const C earlier_term = b != nullptr ? __shfl_up_sync(~0U, term, distance, lanes) : 0;
        if (lane < distance) continue;
        term += factor * earlier_term;
        factor *= earlier_factor;
      }
      const C value = b != nullptr ? factor * carry + term : factor * carry;
      const int64_t i = first + j * lanes + lane;
      if (y != nullptr && i < segment.size) y[place_of(i)] = convert<T>(value);
      carry = __shfl_sync(~0U, value, lanes - 1, lanes);
      product *= factor;
    }
  }
  if (y != nullptr || team >= all.count() || lane != lanes - 1) return;
  factors[segment.total] = product;
  ends[segment.total] = carry;
}

/// Lines are cut only if they are long and too few to fill the GPU.
Segments recurrence_segments(const Call& call) {
  const AroundDim extent = extent_of(call);
  const int64_t wanted = int64_t{cuda::multiprocessors(call)} * 32 / (extent.outer * extent.inner);
  return {extent, extent.size > 8192 && wanted >= 8 ? std::min(wanted, extent.size / 1024) : 1, 1,
          call.attrs<Attributes>().reverse};
}

template <class T>
void launch_recurrence(const Call& call, const Segments& all, const T* a, const T* b, T* y, Carry<T>* factors,
                       Carry<T>* ends) {
  // Where lines lie side by side and fill the GPU, a thread for each reads neighbouring memory.
  const bool is_alone = all.extent.inner > 1 && all.count() >= cuda::multiprocessors(call) * recurrence_threads;
  const auto lanes =
      static_cast<int>(is_alone ? 1 : std::bit_ceil<uint64_t>(std::min<int64_t>(all.length, cuda::warp_size)));
  cuda::launch(call, recurrence_kernel<T>,
               {cuda::blocks_for(all.count() * lanes, recurrence_threads), recurrence_threads}, all,
               cuda::Divider(all.extent.inner), cuda::Divider(all.parts), lanes, a, b, y, factors, ends);
}

size_t recurrence_scratch(const Call& call) {
  const Segments all = recurrence_segments(call);
  return all.parts > 1 ? 2 * all.count() * sizeof(double) : 0;
}

void recur_on_cuda(const Call& call) {
  const Segments all = recurrence_segments(call);
  with_element(call, [&]<class T>() {
    const T *a = call.in<T>(0), *b = call.in<T>(1);
    Carry<T>*factors = call.scratch<Carry<T>>(), *ends = all.parts > 1 ? factors + all.count() : nullptr;
    if (all.parts > 1) {
      launch_recurrence<T>(call, all, a, b, nullptr, factors, ends);
      launch_recurrence<Carry<T>>(call, Segments(all.extent_of_totals(), 1, 1, all.reverse), factors,
                                  b != nullptr ? ends : nullptr, ends, nullptr, nullptr);
    }
    launch_recurrence<T>(call, all, a, b, call.out<T>(), factors, ends);
  });
}

const Kernel& recurrence_cuda = add_kernel("recurrence", {.name = "teams",
                                                          .device = DeviceType::cuda,
                                                          .scratch = recurrence_scratch,
                                                          .run = recur_on_cuda,
                                                          .may_overlap = true});

}  // namespace
}  // namespace kiln::scan
