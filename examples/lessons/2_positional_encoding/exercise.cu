// Exercise 2: the transformer's table, whose sines and cosines alternate. Check it with `./dev lesson 2 --exercise`.
#include "2_positional_encoding/waves.h"

namespace lesson {
namespace {

// Column 2k is the sine and column 2k + 1 the cosine, for positions up to a million. waves.h gives frequency k.
// blockIdx.x is the row; blockIdx.y and threadIdx.x count the pairs, rounded up to whole blocks.
__global__ void encode_interleaved(const float* positions, float* table, Waves waves) {
  // Your code goes here: write each sector of the table only once.
}

void run(const Call& call) {
  const Waves waves = waves_of(call);
  const dim3 blocks(waves.rows, blocks_for(waves.pairs, 256));
  launch(call, encode_interleaved, {blocks, 256}, in<float>(call, 0), out<float>(call), waves);
}

bool accepts(const Call& call) {
  return is_table_in(call, kiln::EncodingLayout::interleaved_sin_cos) && aligned_to_16(call);
}

const Steps steps = {{.op = "positional_encoding", .name = "your kernel", .accepts = accepts, .run = run}};

}  // namespace
}  // namespace lesson
