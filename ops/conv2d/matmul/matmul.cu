// Convolution as matrix products, for builds without cuDNN and for what it declines. The patch of x under each output
// pixel is copied into a column of a matrix, which is known as im2col. A chunk of output pixels, some whole images or
// a band of one, makes the columns of two matrices: the patches [in_channels * taps, pixels] and y [out_channels,
// pixels]. With the groups as the batch:
//
//   y = weight patches        dpatches = weight' dy        dweight += dy patches'
//
// Products come out in the compute dtype, so that a 16-bit result is rounded once.
#include "conv2d/common/bands.h"
#include "conv2d/common/images.h"
#include "conv2d/common/repack.h"
#include "conv2d/common/scratch_layout.h"
#include "conv2d/common/tiles.cuh"
#include "conv2d/kernels.h"
#include "matmul/cublas.h"

namespace kiln::detail::conv {
namespace matmul {
namespace {

constexpr int threads = 256;
constexpr int64_t chunk_bytes = int64_t{64} << 20;

struct Chunk {
  int64_t first_image, images;
  Band band;
  int64_t columns;  // of the matrices; those beyond the chunk's pixels hold zeros
};

struct PatchDividers {
  cuda::Divider columns;
  Grid pixels, taps;
};

template <class T>
__global__ void gather_patches(T* patches, Images<T> x, ConvGeometry g, Chunk chunk, PatchDividers by, int64_t count) {
  for (int64_t i = cuda::thread_index(); i < count; i += cuda::thread_count()) {
    const auto [tap, pixel] = by.columns(i);
    const auto [image, out_row, out_column] = by.pixels(pixel);
    const auto [channel, r, s] = by.taps(tap);
    const int64_t row = (chunk.band.first_row + out_row) * g.stride_height + r * g.dilation_height - g.pad_top;
    const int64_t column = out_column * g.stride_width + s * g.dilation_width - g.pad_left;
    const bool inside = image < chunk.images && row >= 0 && row < g.in_height && column >= 0 && column < g.in_width;
    patches[i] = inside ? *x.at(chunk.first_image + image, channel, row, column) : T{0};
  }
}

struct PixelDividers {
  Grid pixels;
  cuda::Divider channels, stride_height, stride_width;
};

/// The output index that a tap `reach` into the filter lays over padded input index `at`; negative if there is none.
__device__ int64_t output_index(int64_t at, int64_t reach, const cuda::Divider& by_stride) {
  if (at < reach) return -1;
  const auto [index, rest] = by_stride(at - reach);
  return rest == 0 ? index : -1;
}

/// Each thread adds up the patch entries over one pixel of dx, so that no two threads write the same one.
template <class T>
__global__ void sum_patches(Images<T> dx, const Compute<T>* patches, ConvGeometry g, Chunk chunk, PixelDividers by,
                            int64_t count) {
  const Band& band = chunk.band;
  for (int64_t i = cuda::thread_index(); i < count; i += cuda::thread_count()) {
    const auto [plane, own_row, column] = by.pixels(i);
    const auto [image, channel] = by.channels(plane);
    const int64_t row = band.own_begin + own_row;
    Compute<T> sum = 0;
    for (int64_t r = 0; r < g.filter_height; ++r) {
      const int64_t out_row = output_index(row + g.pad_top, r * g.dilation_height, by.stride_height) - band.first_row;
      if (out_row < 0 || out_row >= band.rows) continue;
      for (int64_t s = 0; s < g.filter_width; ++s) {
        const int64_t out_column = output_index(column + g.pad_left, s * g.dilation_width, by.stride_width);
        if (out_column < 0 || out_column >= g.out_width) continue;
        const int64_t tap = (channel * g.filter_height + r) * g.filter_width + s;
        sum += patches[tap * chunk.columns + (image * band.rows + out_row) * g.out_width + out_column];
      }
    }
    *dx.at(chunk.first_image + image, channel, row, column) = convert<T>(sum);
  }
}

/// Every chunk has as many columns as the largest, so that one plan of cuBLAS serves them all.
class ChunkedConvolution {
 public:
  explicit ChunkedConvolution(const Call& call)
      : call_(call),
        pass_(pass_of(call)),
        g_(geometry_of(call)),
        operands_(operands_of(call)),
        dtype_(call.output().dtype()),
        bands_(g_, pass_, wanted_pixels() / g_.out_width),
        images_(g_.batch == 0 ? 1 : even_piece(g_.batch, wanted_pixels() / g_.out_pixels())),
        columns_(ceil_div(images_ * bands_.max_rows() * g_.out_width, 8) * 8),
        patches_(layout_.add(patch_rows() * columns_ * size_of(dtype_for(ConvPass::input_grad)))),
        y_(layout_.add(g_.out_channels * columns_ * size_of(dtype_for(ConvPass::forward)))),
        weight_(layout_.add(weight_bytes())) {}

  size_t scratch_bytes() const { return layout_.bytes() + cublas_workspace(call_, gemm(), gemm_result()); }

  void run() const {
    const Tensor& weight = operands_.weight;
    const ImageBuffer packed{at(weight_), dtype_for(ConvPass::weight_grad), contiguous_strides(weight.shape())};
    if (pass_ == ConvPass::weight_grad) {
      clear(weight_, weight_bytes());
    } else {
      repack(call_, weight.shape(), packed, buffer_of(weight));
    }
    for (int64_t image = 0; image < g_.batch; image += images_) {
      for (int64_t band = 0; band < bands_.count(); ++band) {
        run_chunk({image, std::min(images_, g_.batch - image), bands_[band], columns_});
      }
    }
    if (pass_ == ConvPass::weight_grad) repack(call_, weight.shape(), buffer_of(weight), packed);
  }

 private:
  int64_t patch_rows() const { return g_.in_channels * g_.filter_taps(); }
  /// Of the matrix that `writer` computes.
  DType dtype_for(ConvPass writer) const { return pass_ == writer ? compute_dtype(dtype_) : dtype_; }
  size_t weight_bytes() const { return operands_.weight.numel() * size_of(dtype_for(ConvPass::weight_grad)); }
  std::byte* at(size_t offset) const { return call_.scratch() + offset; }

  int64_t wanted_pixels() const {
    const auto element = static_cast<int64_t>(size_of(compute_dtype(dtype_)));
    return chunk_bytes / element / std::max<int64_t>(patch_rows() + g_.out_channels, 1);
  }

  GemmResult gemm_result() const {
    return pass_ == ConvPass::weight_grad ? GemmResult::add_wide : GemmResult::overwrite_wide;
  }

  Gemm gemm() const {
    const int64_t filters = g_.out_per_group();
    const int64_t taps = g_.patch_size();
    const MatrixLayout weight{taps, filters * taps, pass_ == ConvPass::input_grad};
    const MatrixLayout patches{columns_, taps * columns_, pass_ == ConvPass::weight_grad};
    const MatrixLayout y{columns_, filters * columns_};
    if (pass_ == ConvPass::forward) return {dtype_, g_.groups, filters, columns_, taps, weight, patches, y};
    if (pass_ == ConvPass::input_grad) return {dtype_, g_.groups, taps, columns_, filters, weight, y, patches};
    return {dtype_, g_.groups, filters, taps, columns_, y, patches, weight};
  }

  void multiply(size_t a, size_t b, size_t c) const {
    cublas_multiply(call_, gemm(), gemm_result(), {at(a), at(b), at(c)}, layout_.bytes());
  }

  void clear(size_t offset, size_t bytes) const {
    cuda::check(cudaMemsetAsync(at(offset), 0, bytes, cuda::stream_of(call_)), "clearing scratch");
  }

  void run_chunk(const Chunk& chunk) const {
    const Tensor& y = operands_.y;
    const Shape shape{chunk.images, g_.out_channels, chunk.band.rows, g_.out_width};
    const ImageBuffer matrix{at(y_), dtype_for(ConvPass::forward), {shape[2] * shape[3], columns_, shape[3], 1}};
    const int64_t first = chunk.first_image * y.stride(0) + chunk.band.first_row * y.stride(2);
    const ImageBuffer part{static_cast<std::byte*>(y.raw_data()) + first * size_of(dtype_), dtype_, y.strides()};

    if (pass_ != ConvPass::input_grad) load_patches(chunk);
    if (pass_ == ConvPass::forward) {
      multiply(weight_, patches_, y_);
      return repack(call_, shape, part, matrix, call_.has_input(2) ? call_.input(2) : Tensor());
    }
    if (shape.numel() < g_.out_channels * columns_) clear(y_, g_.out_channels * columns_ * size_of(dtype_));
    repack(call_, shape, matrix, part);
    if (pass_ == ConvPass::weight_grad) return multiply(y_, patches_, weight_);
    multiply(weight_, y_, patches_);
    store_patches(chunk);
  }

  void load_patches(const Chunk& chunk) const {
    const int64_t count = patch_rows() * columns_;
    const PatchDividers by{cuda::Divider(columns_), Grid(chunk.band.rows, g_.out_width),
                           Grid(g_.filter_height, g_.filter_width)};
    with_bits(dtype_, [&]<class Bits>() {
      cuda::launch(call_, gather_patches<Bits>, {cuda::blocks_for(count, threads), threads},
                   reinterpret_cast<Bits*>(at(patches_)), Images<Bits>(operands_.x), g_, chunk, by, count);
    });
  }

  void store_patches(const Chunk& chunk) const {
    using cuda::Divider;
    const int64_t rows = chunk.band.own_end - chunk.band.own_begin;
    const int64_t count = chunk.images * g_.in_channels * rows * g_.in_width;
    const PixelDividers by{Grid(rows, g_.in_width), Divider(g_.in_channels), Divider(g_.stride_height),
                           Divider(g_.stride_width)};
    with_floating(dtype_, [&]<class T>() {
      cuda::launch(call_, sum_patches<T>, {cuda::blocks_for(count, threads), threads}, Images<T>(operands_.x),
                   reinterpret_cast<const Compute<T>*>(at(patches_)), g_, chunk, by, count);
    });
  }

  const Call& call_;
  ConvPass pass_;
  ConvGeometry g_;
  ConvOperands operands_;
  DType dtype_;
  Bands bands_;
  int64_t images_, columns_;
  ScratchLayout layout_;
  size_t patches_, y_, weight_;
};

}  // namespace
}  // namespace matmul

Kernel matmul_conv() {
  return {.name = "matmul",
          .device = DeviceType::cuda,
          .strided = true,
          .scratch = [](const Call& call) { return matmul::ChunkedConvolution(call).scratch_bytes(); },
          .run = [](const Call& call) { matmul::ChunkedConvolution(call).run(); },
          .may_overlap = true};
}

}  // namespace kiln::detail::conv
