// The solution of exercise 2.
#include "2_positional_encoding/waves.h"

namespace lesson {
namespace {

__global__ void encode_interleaved(const float* positions, float* table, Waves waves) {
  const int row = blockIdx.x, k = blockIdx.y * blockDim.x + threadIdx.x;
  if (k >= waves.pairs) return;
  const double turns = positions[row] * waves.scale * (1 / full_turn) * exp2(waves.log2_ratio * k);
  float sine, cosine;
  sincosf(static_cast<float>(full_turn * (turns - rint(turns))), &sine, &cosine);
  reinterpret_cast<float2*>(table)[row * waves.pairs + k] = make_float2(sine, cosine);
}

void run(const Call& call) {
  const Waves waves = waves_of(call);
  const dim3 blocks(waves.rows, blocks_for(waves.pairs, 256));
  launch(call, encode_interleaved, {blocks, 256}, in<float>(call, 0), out<float>(call), waves);
}

bool accepts(const Call& call) {
  return is_table_in(call, kiln::EncodingLayout::interleaved_sin_cos) && aligned_to_16(call);
}

const Steps steps = {{.op = "positional_encoding", .name = "solution", .accepts = accepts, .run = run}};

}  // namespace
}  // namespace lesson
