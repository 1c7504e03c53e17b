// Lesson 13: attention, forward and backward. README.md explains each step. For each head,
//
//   weights = softmax(scale * query key^T)      out = weights value
//
// Query i and key j have one score and one weight. Blocks along z take the heads.
#include <cfloat>

#include "13_attention/heads.h"

namespace lesson {
namespace {

// Steps 1 and 5 are made of products, as in step 3 of lesson 5.

/// A matrix for each head, of `rows` by `columns` as it lies in memory.
struct Operand {
  const float* data;
  int rows, columns;
  bool is_transposed = false;

  Operand transposed() const { return {data, rows, columns, true}; }

  /// Copies the 32 by 32 tile at (top, left) of the matrix as it is used, with the lanes along its rows in memory.
  __device__ void load(float (&tile)[32][33], int top, int left) const {
    const int x = threadIdx.x, column = (is_transposed ? top : left) + x;
    for (int y = threadIdx.y; y < 32; y += blockDim.y) {
      const int row = (is_transposed ? left : top) + y;
      const float value = row < rows && column < columns ? data[(blockIdx.z * rows + row) * columns + column] : 0;
      tile[is_transposed ? x : y][is_transposed ? y : x] = value;
    }
  }
};

// c = scale * a b. A thread has eight rows of one column.
__global__ void product(Operand a, Operand b, float* c, int m, int n, int k, float scale) {
  __shared__ float a_tile[32][33], b_tile[32][33];
  const int top = 32 * blockIdx.y, left = 32 * blockIdx.x, first = 8 * threadIdx.y, column = left + threadIdx.x;
  float sums[8] = {};
  for (int start = 0; start < k; start += 32) {
    a.load(a_tile, top, start);
    b.load(b_tile, start, left);
    __syncthreads();
    for (int t = 0; t < 32; ++t) {
      const float right = b_tile[t][threadIdx.x];
#pragma unroll
      for (int r = 0; r < 8; ++r) sums[r] += a_tile[first + r][t] * right;
    }
    __syncthreads();
  }
#pragma unroll
  for (int r = 0; r < 8; ++r) {
    if (top + first + r < m && column < n) c[(blockIdx.z * m + top + first + r) * n + column] = scale * sums[r];
  }
}

void multiply(const Call& call, const Operand& a, const Operand& b, float* c, float scale = 1) {
  const int m = a.is_transposed ? a.columns : a.rows, k = a.is_transposed ? a.rows : a.columns;
  const int n = b.is_transposed ? b.rows : b.columns;
  const dim3 blocks(blocks_for(n, 32), blocks_for(m, 32), heads_of(call).count);
  launch(call, product, {blocks, dim3(32, 4)}, a, b, c, m, n, k, scale);
}

__device__ float warp_sum(float value) {
  for (int mask = 16; mask > 0; mask /= 2) value += __shfl_xor_sync(0xffffffff, value, mask);
  return value;
}

// Step 1. Three kernels: a product, lesson 4's softmax with a warp for each row, and another product.
__global__ void softmax_rows(float* scores, float* log_sums, int keys) {
  float* const row = scores + blockIdx.x * keys;
  float top = -FLT_MAX, total = 0;
  for (int j = threadIdx.x; j < keys; j += 32) top = fmaxf(top, row[j]);
  for (int mask = 16; mask > 0; mask /= 2) top = fmaxf(top, __shfl_xor_sync(0xffffffff, top, mask));
  for (int j = threadIdx.x; j < keys; j += 32) total += expf(row[j] - top);
  total = warp_sum(total);
  for (int j = threadIdx.x; j < keys; j += 32) row[j] = expf(row[j] - top) / total;
  if (threadIdx.x == 0) save_log_sum(log_sums, blockIdx.x, top + logf(total));
}

LaunchShape a_warp_a_query(const Heads& heads) { return {static_cast<unsigned>(heads.count * heads.queries), 32}; }

template <int matrices>
size_t bytes_of_scores(const Call& call) {
  return matrices * call.input(Slot::query).nbytes() / head_size * call.input(Slot::key).size(2);
}

void run_unfused(const Call& call) {
  const Heads heads = heads_of(call);
  const Operand query = {heads.query, heads.queries, head_size}, key = {heads.key, heads.keys, head_size};
  float* const scores = call.scratch<float>();
  multiply(call, query, key.transposed(), scores, heads.scale);
  launch(call, softmax_rows, a_warp_a_query(heads), scores, out<float>(call, 1), heads.keys);
  multiply(call, {scores, heads.queries, heads.keys}, {heads.value, heads.keys, head_size}, out<float>(call, 0));
}

// In the fused kernels a thread owns a query, or a key, and keeps its vectors in registers.

constexpr int threads = 64;

struct Vector {
  float at[head_size] = {};

  __device__ float dot(const float* other) const {
    float sum = 0;
#pragma unroll
    for (int d = 0; d < head_size; ++d) sum += at[d] * other[d];
    return sum;
  }

  /// Becomes `keep` times itself, plus `factor` times the other.
  __device__ void add(float factor, const float* other, float keep = 1) {
#pragma unroll
    for (int d = 0; d < head_size; ++d) at[d] = keep * at[d] + factor * other[d];
  }
};

/// Lesson 4's online softmax, with the weighted sum of the values beside the sum of the weights.
struct Gatherer {
  float top = -FLT_MAX, total = 0;
  Vector sum;

  __device__ void take(float score, const float* value) {
    const float grown = fmaxf(top, score), fade = expf(top - grown), weight = expf(score - grown);
    total = total * fade + weight;
    sum.add(weight, value, fade);
    top = grown;
  }
};

LaunchShape a_thread_each(const Heads& heads, int length) {
  return {dim3(blocks_for(length, threads), 1, heads.count), threads};
}

// Step 2. One kernel. A score is used as soon as it is made, and never stored.
__global__ void attend(Heads heads, float* out, float* log_sums) {
  const int i = blockIdx.x * threads + threadIdx.x, own = blockIdx.z * heads.queries + i;
  if (i >= heads.queries) return;
  Vector query;
  query.add(heads.scale, heads.query + own * head_size);
  Gatherer gathered;
  for (int j = 0; j < heads.keys; ++j) {
    const int at = (blockIdx.z * heads.keys + j) * head_size;
    gathered.take(query.dot(heads.key + at), heads.value + at);
  }
#pragma unroll
  for (int d = 0; d < head_size; ++d) out[own * head_size + d] = gathered.sum.at[d] / gathered.total;
  save_log_sum(log_sums, own, gathered.top + logf(gathered.total));
}

// Step 3. Every vector goes through a tile in shared memory, which the block copies with coalesced accesses.

/// A vector for each of a block's threads. The unused column keeps threads that read their own out of each other's
/// bank.
using Tile = float[threads][head_size + 1];

/// Copies this head's vectors from `first` on, and zeros past the last. It waits for the block before and after.
__device__ void load_tile(Tile& tile, const float* vectors, int first, int length) {
  __syncthreads();
  for (int e = threadIdx.x; e < threads * head_size; e += threads) {
    const bool is_inside = first + e / head_size < length;
    tile[e / head_size][e % head_size] = is_inside ? vectors[(blockIdx.z * length + first) * head_size + e] : 0;
  }
  __syncthreads();
}

/// Gives each thread its own vector, times `factor`.
__device__ Vector load_own(Tile& tile, const float* vectors, int length, float factor = 1) {
  load_tile(tile, vectors, blockIdx.x * threads, length);
  Vector own;
  own.add(factor, tile[threadIdx.x]);
  return own;
}

__device__ void store_own(Tile& tile, float* vectors, int length, const Vector& own, float factor = 1) {
  const int first = blockIdx.x * threads;
  __syncthreads();
#pragma unroll
  for (int d = 0; d < head_size; ++d) tile[threadIdx.x][d] = factor * own.at[d];
  __syncthreads();
  for (int e = threadIdx.x; e < threads * head_size && first + e / head_size < length; e += threads)
    vectors[(blockIdx.z * length + first) * head_size + e] = tile[e / head_size][e % head_size];
}

// Step 4. Under a causal mask, no query of this block sees a key past its last.
__device__ int keys_seen_by_block(const Heads& heads) {
  return heads.is_causal ? min(heads.keys, static_cast<int>(blockIdx.x + 1) * threads) : heads.keys;
}

template <bool skips_tiles>
__global__ void attend_in_tiles(Heads heads, float* out, float* log_sums) {
  __shared__ Tile keys, values;
  const int i = blockIdx.x * threads + threadIdx.x, end = skips_tiles ? keys_seen_by_block(heads) : heads.keys;
  const Vector query = load_own(keys, heads.query, heads.queries, heads.scale);
  Gatherer gathered;
  for (int first = 0; first < end; first += threads) {
    load_tile(keys, heads.key, first, heads.keys);
    load_tile(values, heads.value, first, heads.keys);
    for (int j = 0; j < min(threads, end - first); ++j) {
      if (heads.sees(i, first + j)) gathered.take(query.dot(keys[j]), values[j]);
    }
  }
  store_own(keys, out, heads.queries, gathered.sum, 1 / gathered.total);
  if (i < heads.queries) save_log_sum(log_sums, blockIdx.z * heads.queries + i, gathered.top + logf(gathered.total));
}

template <void (*kernel)(Heads, float*, float*)>
void run_fused(const Call& call) {
  const Heads heads = heads_of(call);
  launch(call, kernel, a_thread_each(heads, heads.queries), heads, out<float>(call, 0), out<float>(call, 1));
}

// The backward pass. With delta[i] = dout[i] . out[i]:
//
//   weights = exp(scores - log_sum)      dscores = weights * (dout value^T - delta)
//   dquery = scale * dscores key         dkey = scale * dscores^T query         dvalue = weights^T dout

struct Saved {
  const float *out, *log_sums, *dout;
};

Saved saved_of(const Call& call) {
  return {in<float>(call, Slot::out), in<float>(call, Slot::log_sum), in<float>(call, Slot::dout)};
}

// Step 5. Five products, and between them a kernel that turns scores into weights and dweights into dscores.
__global__ void weigh_rows(float* scores, float* dweights, Saved saved, int keys) {
  const int own = blockIdx.x * head_size + threadIdx.x;
  const float delta = warp_sum(saved.dout[own] * saved.out[own]), log_sum = saved.log_sums[2 * blockIdx.x];
  for (int j = threadIdx.x; j < keys; j += 32) {
    const int at = blockIdx.x * keys + j;
    const float weight = expf(scores[at] - log_sum);
    scores[at] = weight;
    dweights[at] = weight * (dweights[at] - delta);
  }
}

void run_unfused_backward(const Call& call) {
  const Heads heads = heads_of(call);
  const Saved saved = saved_of(call);
  const Operand query = {heads.query, heads.queries, head_size}, dout = {saved.dout, heads.queries, head_size};
  const Operand key = {heads.key, heads.keys, head_size}, value = {heads.value, heads.keys, head_size};
  float* const first = call.scratch<float>();
  float* const second = first + heads.count * heads.queries * heads.keys;
  multiply(call, query, key.transposed(), first, heads.scale);
  multiply(call, dout, value.transposed(), second);
  launch(call, weigh_rows, a_warp_a_query(heads), first, second, saved, heads.keys);
  const Operand weights = {first, heads.queries, heads.keys}, dscores = {second, heads.queries, heads.keys};
  multiply(call, dscores, key, out<float>(call, Slot::dquery), heads.scale);
  multiply(call, dscores.transposed(), query, out<float>(call, Slot::dkey), heads.scale);
  multiply(call, weights.transposed(), dout, out<float>(call, Slot::dvalue));
}

// Step 6. Two kernels, which each make the weights again. In the first a thread owns a query, and sums over the keys.
__global__ void backward_for_queries(Heads heads, Saved saved, float* dquery, float* deltas) {
  __shared__ Tile keys, values;
  const int i = blockIdx.x * threads + threadIdx.x, own = blockIdx.z * heads.queries + i;
  const Vector query = load_own(keys, heads.query, heads.queries, heads.scale);
  const Vector dout = load_own(keys, saved.dout, heads.queries);
  load_tile(keys, saved.out, blockIdx.x * threads, heads.queries);
  const float delta = dout.dot(keys[threadIdx.x]), log_sum = i < heads.queries ? saved.log_sums[2 * own] : 0;
  if (i < heads.queries) deltas[own] = delta;

  Vector sum;
  const int end = keys_seen_by_block(heads);
  for (int first = 0; first < end; first += threads) {
    load_tile(keys, heads.key, first, heads.keys);
    load_tile(values, heads.value, first, heads.keys);
    for (int j = 0; j < min(threads, end - first); ++j) {
      if (!heads.sees(i, first + j)) continue;
      const float weight = expf(query.dot(keys[j]) - log_sum);
      sum.add(weight * (dout.dot(values[j]) - delta), keys[j]);
    }
  }
  store_own(keys, dquery, heads.queries, sum, heads.scale);
}

// In the second a thread owns a key and its value, and sums over the queries.
__global__ void backward_for_keys(Heads heads, Saved saved, const float* deltas, float* dkey, float* dvalue) {
  __shared__ Tile queries, douts;
  __shared__ float log_sum[threads], delta[threads];
  const int j = blockIdx.x * threads + threadIdx.x;
  const Vector key = load_own(queries, heads.key, heads.keys, heads.scale);
  const Vector value = load_own(queries, heads.value, heads.keys);
  Vector for_key, for_value;
  for (int first = heads.is_causal ? blockIdx.x * threads : 0; first < heads.queries; first += threads) {
    const int count = min(threads, heads.queries - first), own = blockIdx.z * heads.queries + first + threadIdx.x;
    load_tile(queries, heads.query, first, heads.queries);
    if (static_cast<int>(threadIdx.x) < count) {  // between the barriers of the two tiles
      log_sum[threadIdx.x] = saved.log_sums[2 * own];
      delta[threadIdx.x] = deltas[own];
    }
    load_tile(douts, saved.dout, first, heads.queries);
    for (int i = 0; i < count; ++i) {
      if (!heads.sees(first + i, j)) continue;
      const float weight = expf(key.dot(queries[i]) - log_sum[i]);
      for_value.add(weight, douts[i]);
      for_key.add(weight * (value.dot(douts[i]) - delta[i]), queries[i]);
    }
  }
  store_own(queries, dkey, heads.keys, for_key, heads.scale);
  store_own(queries, dvalue, heads.keys, for_value);
}

size_t bytes_of_deltas(const Call& call) { return call.input(Slot::query).nbytes() / head_size; }

void run_fused_backward(const Call& call) {
  const Heads heads = heads_of(call);
  launch(call, backward_for_queries, a_thread_each(heads, heads.queries), heads, saved_of(call),
         out<float>(call, Slot::dquery), call.scratch<float>());
  launch(call, backward_for_keys, a_thread_each(heads, heads.keys), heads, saved_of(call), call.scratch<float>(),
         out<float>(call, Slot::dkey), out<float>(call, Slot::dvalue));
}

bool is_causal(const Call& call) { return call.attrs<kiln::detail::AttentionAttrs>().is_causal; }
bool unmasked(const Call& call) { return is_plain_attention(call) && !is_causal(call); }
bool causal(const Call& call) { return is_plain_attention(call) && is_causal(call); }

const Steps steps = {
    {.op = "attention",
     .name = "1 three kernels",
     .accepts = unmasked,
     .scratch = bytes_of_scores<1>,
     .run = run_unfused},
    {.op = "attention", .name = "2 fused", .accepts = unmasked, .run = run_fused<attend>},
    {.op = "attention", .name = "3 tiles", .accepts = is_plain_attention, .run = run_fused<attend_in_tiles<false>>},
    {.op = "attention", .name = "4 tiles skipped", .accepts = causal, .run = run_fused<attend_in_tiles<true>>},
    {.op = "attention_grad",
     .name = "5 six kernels",
     .accepts = unmasked,
     .scratch = bytes_of_scores<2>,
     .run = run_unfused_backward},
    {.op = "attention_grad",
     .name = "6 fused",
     .accepts = is_plain_attention,
     .scratch = bytes_of_deltas,
     .run = run_fused_backward},
};

}  // namespace
}  // namespace lesson
