// The solution of exercise 10.
#include "10_scan/lines.h"
#include "harness/steps.h"

namespace lesson {
namespace {

/// One step of the recurrence, or a run of them: it takes y to factor * y + term.
struct Map {
  float factor, term;
};

/// The one map that does `first` and then `second`.
__device__ Map chain(Map first, Map second) {
  return {second.factor * first.factor, second.factor * first.term + second.term};
}

// y[i] = a[i] * y[i - 1] + b[i] along a row, from 0. If it is reversed, from the row's end, with y[i + 1] in place of
// y[i - 1]. A block is one warp, and takes a row.
__global__ void recurrence(const float* a, const float* b, float* y, int n, bool is_reversed) {
  const int lane = threadIdx.x;
  float carry = 0;
  for (int tile = 0; tile < n; tile += 32) {
    const int i = tile + lane, place = blockIdx.x * n + (is_reversed ? n - 1 - i : i);
    Map own = {1, 0};  // changes nothing
    if (i < n) own = {a[place], b[place]};
    for (int distance = 1; distance < 32; distance *= 2) {
      const Map earlier = {__shfl_up_sync(0xffffffff, own.factor, distance),
                           __shfl_up_sync(0xffffffff, own.term, distance)};
      if (lane >= distance) own = chain(earlier, own);  // unlike a sum's, the order matters
    }
    const float result = own.factor * carry + own.term;
    if (i < n) y[place] = result;
    carry = __shfl_sync(0xffffffff, result, 31);
  }
}

void run(const Call& call) {
  const kiln::Tensor& a = call.input(0);
  launch(call, recurrence, {static_cast<unsigned>(a.size(0)), 32}, in<float>(call, 0), in<float>(call, 1),
         out<float>(call), static_cast<int>(a.size(1)), is_reversed(call));
}

bool accepts(const Call& call) { return scans_rows(call) && call.has_input(1); }

const Steps steps = {{.op = "recurrence", .name = "solution", .accepts = accepts, .run = run}};

}  // namespace
}  // namespace lesson
