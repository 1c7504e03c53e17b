// Exercise 10: a scan of another operation. Check it with `./dev lesson 10 --exercise`.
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
  return second;  // Your code goes here.
}

// y[i] = a[i] * y[i - 1] + b[i] along a row, from 0. If it is reversed, from the row's end, with y[i + 1] in place of
// y[i - 1]. A block is one warp, and takes a row.
__global__ void recurrence(const float* a, const float* b, float* y, int n, bool is_reversed) {
  // And here: take 32 elements at a time, scan their maps with `chain`, and carry the last y on to the next 32.
}

void run(const Call& call) {
  const kiln::Tensor& a = call.input(0);
  launch(call, recurrence, {static_cast<unsigned>(a.size(0)), 32}, in<float>(call, 0), in<float>(call, 1),
         out<float>(call), static_cast<int>(a.size(1)), is_reversed(call));
}

bool accepts(const Call& call) { return scans_rows(call) && call.has_input(1); }

const Steps steps = {{.op = "recurrence", .name = "your kernel", .accepts = accepts, .run = run}};

}  // namespace
}  // namespace lesson
