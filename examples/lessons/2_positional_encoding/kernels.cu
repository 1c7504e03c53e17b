// Lesson 2: a table with a row for each position: its sines, then its cosines. README.md explains each step.
#include "2_positional_encoding/waves.h"

namespace lesson {
namespace {

constexpr int threads = 256;

__device__ float float_angle(float position, int k, Waves waves) {
  return position * static_cast<float>(waves.scale) * exp2f(static_cast<float>(waves.log2_ratio) * k);
}

// Step 1. One launch for the sines and one for the cosines. A thread takes a position, and blockIdx.y a frequency.
__global__ void encode_down_columns(const float* positions, float* table, Waves waves, bool cosines) {
  const int row = blockIdx.x * blockDim.x + threadIdx.x, k = blockIdx.y;
  if (row >= waves.rows) return;
  const float angle = float_angle(positions[row], k, waves);
  table[(row * 2 + cosines) * waves.pairs + k] = cosines ? cosf(angle) : sinf(angle);
}

void run_down_columns(const Call& call) {
  const Waves waves = waves_of(call);
  const dim3 blocks(blocks_for(waves.rows, threads), waves.pairs);
  for (const bool cosines : {false, true})
    launch(call, encode_down_columns, {blocks, threads}, in<float>(call, 0), out<float>(call), waves, cosines);
}

// Step 2. Exchange the roles: a thread takes a frequency, so that a warp writes along a row.
__global__ void encode_along_rows(const float* positions, float* table, Waves waves, bool cosines) {
  const int row = blockIdx.x, k = blockIdx.y * blockDim.x + threadIdx.x;
  if (k >= waves.pairs) return;
  const float angle = float_angle(positions[row], k, waves);
  table[(row * 2 + cosines) * waves.pairs + k] = cosines ? cosf(angle) : sinf(angle);
}

LaunchShape thread_for_each_pair(Waves waves) { return {dim3(waves.rows, blocks_for(waves.pairs, threads)), threads}; }

void run_along_rows(const Call& call) {
  const Waves waves = waves_of(call);
  for (const bool cosines : {false, true})
    launch(call, encode_along_rows, thread_for_each_pair(waves), in<float>(call, 0), out<float>(call), waves, cosines);
}

// Step 3. One launch. A sine and its cosine share the position, the angle and most of the arithmetic.
__global__ void encode_pairs(const float* positions, float* table, Waves waves) {
  const int row = blockIdx.x, k = blockIdx.y * blockDim.x + threadIdx.x;
  if (k >= waves.pairs) return;
  float sine, cosine;
  sincosf(float_angle(positions[row], k, waves), &sine, &cosine);
  table[row * 2 * waves.pairs + k] = sine;
  table[(row * 2 + 1) * waves.pairs + k] = cosine;
}

// Step 4. Count the angle in turns, in double, and drop the whole turns before rounding it to float.
__device__ double turns_per_position(int k, Waves waves) {
  return waves.scale * (1 / full_turn) * exp2(waves.log2_ratio * k);
}

__device__ float small_angle(double turns) { return static_cast<float>(full_turn * (turns - rint(turns))); }

__global__ void encode_in_turns(const float* positions, float* table, Waves waves) {
  const int row = blockIdx.x, k = blockIdx.y * blockDim.x + threadIdx.x;
  if (k >= waves.pairs) return;
  float sine, cosine;
  sincosf(small_angle(positions[row] * turns_per_position(k, waves)), &sine, &cosine);
  table[row * 2 * waves.pairs + k] = sine;
  table[(row * 2 + 1) * waves.pairs + k] = cosine;
}

template <void (*kernel)(const float*, float*, Waves)>
void run_pairs(const Call& call) {
  const Waves waves = waves_of(call);
  launch(call, kernel, thread_for_each_pair(waves), in<float>(call, 0), out<float>(call), waves);
}

// Step 5. A thread fills a tile: it works out four frequencies once, and uses them for 16 rows.
constexpr int tile_rows = 16, tile_threads = 128;

__global__ void encode_tiles(const float* positions, float* table, Waves waves) {
  const int first_row = blockIdx.x * tile_rows, k = 4 * (blockIdx.y * blockDim.x + threadIdx.x);
  if (k >= waves.pairs) return;
  double frequency[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) frequency[i] = turns_per_position(k + i, waves);

  for (int row = first_row; row < first_row + tile_rows && row < waves.rows; ++row) {
    const double position = positions[row];
    float s[4], c[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) sincosf(small_angle(position * frequency[i]), &s[i], &c[i]);
    *reinterpret_cast<float4*>(&table[row * 2 * waves.pairs + k]) = make_float4(s[0], s[1], s[2], s[3]);
    *reinterpret_cast<float4*>(&table[(row * 2 + 1) * waves.pairs + k]) = make_float4(c[0], c[1], c[2], c[3]);
  }
}

void run_tiles(const Call& call) {
  const Waves waves = waves_of(call);
  const dim3 blocks(blocks_for(waves.rows, tile_rows), blocks_for(waves.pairs, 4 * tile_threads));
  launch(call, encode_tiles, {blocks, tile_threads}, in<float>(call, 0), out<float>(call), waves);
}

bool is_planar(const Call& call) { return is_table_in(call, kiln::EncodingLayout::planar_sin_cos); }
bool has_tiles(const Call& call) { return is_planar(call) && waves_of(call).pairs % 4 == 0 && aligned_to_16(call); }

constexpr const char* op = "positional_encoding";

const Steps steps = {
    {.op = op, .name = "1 down the columns", .accepts = is_planar, .run = run_down_columns},
    {.op = op, .name = "2 along the rows", .accepts = is_planar, .run = run_along_rows},
    {.op = op, .name = "3 one launch", .accepts = is_planar, .run = run_pairs<encode_pairs>},
    {.op = op, .name = "4 whole turns dropped", .accepts = is_planar, .run = run_pairs<encode_in_turns>},
    {.op = op, .name = "5 a tile for each thread", .accepts = has_tiles, .run = run_tiles},
};

}  // namespace
}  // namespace lesson
