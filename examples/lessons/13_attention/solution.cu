// The solution of exercise 13.
#include <cfloat>

#include "13_attention/heads.h"

namespace lesson {
namespace {

constexpr int warps = 4;

/// What some of the keys have given a query, for one element of the result.
struct Gathered {
  float top = -FLT_MAX;  // their largest score
  float total = 0;       // the sum of exp(score - top)
  float sum = 0;         // the sum of exp(score - top) * value
};

/// What the keys of both give together. One key alone gives {score, 1, value}.
__device__ Gathered merge(Gathered a, Gathered b) {
  const float top = fmaxf(a.top, b.top), fade_a = expf(a.top - top), fade_b = expf(b.top - top);
  return {top, a.total * fade_a + b.total * fade_b, a.sum * fade_a + b.sum * fade_b};
}

// A block takes a head. Lane d has element d of the query, of each key and value, and of the result. Warp w takes keys
// w, w + warps, and so on.
__global__ void attend_once(Heads heads, float* out, float* log_sums) {
  const int head = blockIdx.x, lane = threadIdx.x, warp = threadIdx.y;
  const float query = heads.query[head * head_size + lane] * heads.scale;
  Gathered own;
  for (int j = warp; j < heads.keys; j += warps) {
    const int at = (head * heads.keys + j) * head_size + lane;
    float score = query * heads.key[at];
    for (int mask = 16; mask > 0; mask /= 2) score += __shfl_xor_sync(0xffffffff, score, mask);
    own = merge(own, {score, 1, heads.value[at]});
  }

  __shared__ float tops[warps], totals[warps], sums[warps][head_size];
  sums[warp][lane] = own.sum;
  if (lane == 0) {
    tops[warp] = own.top;
    totals[warp] = own.total;
  }
  __syncthreads();
  if (warp > 0) return;
  for (int other = 1; other < warps; ++other) own = merge(own, {tops[other], totals[other], sums[other][lane]});
  out[head * head_size + lane] = own.sum / own.total;
  if (lane == 0) save_log_sum(log_sums, head, own.top + logf(own.total));
}

void run(const Call& call) {
  const Heads heads = heads_of(call);
  launch(call, attend_once, {static_cast<unsigned>(heads.count), dim3(head_size, warps)}, heads, out<float>(call, 0),
         out<float>(call, 1));
}

bool accepts(const Call& call) {
  return is_plain_attention(call) && call.input(Slot::query).size(2) == 1 &&
         !call.attrs<kiln::detail::AttentionAttrs>().is_causal;
}

// One sample has scores near 100, which float knows less well.
const Steps steps = {{.op = "attention", .name = "solution", .accepts = accepts, .run = run, .tolerance_scale = 4}};

}  // namespace
}  // namespace lesson
