// Exercise 13: attention for one query. Check it with `./dev lesson 13 --exercise`.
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
  return a;  // Your code goes here.
}

// A block takes a head. Lane d has element d of the query, of each key and value, and of the result. Warp w takes keys
// w, w + warps, and so on.
__global__ void attend_once(Heads heads, float* out, float* log_sums) {
  const int head = blockIdx.x, lane = threadIdx.x, warp = threadIdx.y;
  // And here: gather the warp's keys, and merge the four warps. Then write out[head * head_size + lane], and call
  // save_log_sum(log_sums, head, ...) from one thread.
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
const Steps steps = {{.op = "attention", .name = "your kernel", .accepts = accepts, .run = run, .tolerance_scale = 4}};

}  // namespace
}  // namespace lesson
