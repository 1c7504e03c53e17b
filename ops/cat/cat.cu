#include "kiln/detail/kernel_tools.h"

#include "copy/elements.h"
#include "copy/word_size.h"
#include "kiln/detail/cat_pieces.h"

// One launch copies many pieces. Their descriptions are the kernel's argument, and each has a range of the blocks.
namespace kiln::detail {
namespace {

constexpr int threads = 256;
constexpr int words_per_thread = 2;
/// A piece that has more dimensions than this, once they are merged, gets a launch of its own.
constexpr int most_dims = 4;

/// A copy in the widest words that its rows allow. Dimension 0 is the innermost, and strides count bytes.
struct Piece {
  const char* from;
  char* to;
  int64_t words;
  unsigned first_block;
  int16_t rank, word_bytes;
  cuda::Divider sizes[most_dims - 1];
  int64_t from_strides[most_dims], to_strides[most_dims];
};

/// Arguments may take 4 KB, or 32 KB since CUDA 12.1. Short ones launch sooner.
constexpr int short_table = 8;
constexpr int long_table = (CUDART_VERSION >= 12010 ? 32000 : 4000) / sizeof(Piece);

template <int Size>
struct Table {
  int count;
  Piece pieces[Size];
};

Piece describe(const ElementwiseLoop& loop, unsigned first_block) {
  const auto element = static_cast<int64_t>(size_of(loop.out.dtype));
  Piece piece{};
  piece.from = static_cast<const char*>(loop.in[0].data);
  piece.to = static_cast<char*>(loop.out.data);
  piece.first_block = first_block;
  piece.rank = static_cast<int16_t>(loop.rank);
  const bool has_rows = loop.in[0].strides[0] == 1 && loop.out.strides[0] == 1;
  WordSize word;
  word.fit(has_rows ? loop.sizes[0] * element : element);
  word.fit(piece.from);
  word.fit(piece.to);
  for (int dim = 1; dim < loop.rank; ++dim) {
    word.fit(loop.in[0].strides[dim] * element);
    word.fit(loop.out.strides[dim] * element);
  }
  const int64_t per_word = word.bytes() / element;
  piece.word_bytes = static_cast<int16_t>(word.bytes());
  piece.words = loop.count / per_word;
  for (int dim = 0; dim < loop.rank; ++dim) {
    const int64_t step = dim == 0 ? per_word : 1;
    if (dim + 1 < loop.rank) piece.sizes[dim] = cuda::Divider(loop.sizes[dim] / step);
    piece.from_strides[dim] = loop.in[0].strides[dim] * step * element;
    piece.to_strides[dim] = loop.out.strides[dim] * step * element;
  }
  return piece;
}

template <class Word>
__device__ __forceinline__ void move_words(const char* const (&from)[words_per_thread],
                                           char* const (&to)[words_per_thread]) {
  Word words[words_per_thread];
#pragma unroll
  for (int i = 0; i < words_per_thread; ++i) words[i] = *reinterpret_cast<const Word*>(from[i]);
#pragma unroll
  for (int i = 0; i < words_per_thread; ++i) {
    if (to[i] != nullptr) *reinterpret_cast<Word*>(to[i]) = words[i];
  }
}

template <int Size>
__global__ void __launch_bounds__(threads) cat_kernel(const __grid_constant__ Table<Size> table) {
  int low = 0;
  for (int high = table.count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (table.pieces[middle].first_block <= blockIdx.x ? low : high) = middle;
  }
  const Piece& piece = table.pieces[low];

  const char* from[words_per_thread];
  char* to[words_per_thread];
#pragma unroll
  for (int i = 0; i < words_per_thread; ++i) {
    const int64_t word = (int64_t{blockIdx.x - piece.first_block} * words_per_thread + i) * threads + threadIdx.x;
    int64_t rest = word < piece.words ? word : 0, from_offset = 0, to_offset = 0;
#pragma unroll 1
    for (int dim = 0; dim + 1 < piece.rank; ++dim) {
      const auto [outer, place] = piece.sizes[dim](rest);
      from_offset += place * piece.from_strides[dim];
      to_offset += place * piece.to_strides[dim];
      rest = outer;
    }
    from[i] = piece.from + from_offset + rest * piece.from_strides[piece.rank - 1];
    to[i] = word < piece.words ? piece.to + to_offset + rest * piece.to_strides[piece.rank - 1] : nullptr;
  }
  switch (piece.word_bytes) {
    case 16: return move_words<__uint128_t>(from, to);
    case 8: return move_words<uint64_t>(from, to);
    case 4: return move_words<uint32_t>(from, to);
    case 2: return move_words<uint16_t>(from, to);
    default: return move_words<uint8_t>(from, to);
  }
}

template <int Size>
void copy_in_tables(const Call& call) {
  Table<Size> table{};
  unsigned blocks = 0;
  const auto flush = [&] {
    if (table.count > 0) cuda::launch(call, cat_kernel<Size>, {blocks, threads}, table);
    table.count = 0;
    blocks = 0;
  };
  for_each_piece(call, [&](const Tensor& part, const Tensor& input) {
    const ElementwiseLoop loop = make_loop(part, {input}, nullptr, compute_dtype(part.dtype()));
    if (loop.rank > most_dims) return copy_elements_on_cuda(call, loop);
    const Piece& piece = table.pieces[table.count++] = describe(loop, blocks);
    blocks += cuda::blocks_for(piece.words, threads * words_per_thread);
    if (table.count == Size) flush();
  });
  flush();
}

void copy_pieces(const Call& call) {
  call.inputs().size() <= short_table ? copy_in_tables<short_table>(call) : copy_in_tables<long_table>(call);
}

const Kernel& cat_cuda = add_kernel("cat", {.name = "pieces",
                                            .device = DeviceType::cuda,
                                            .strided = true,
                                            .run = copy_pieces,
                                            .may_overlap = true,
                                            .may_fuse = true});

}  // namespace
}  // namespace kiln::detail
