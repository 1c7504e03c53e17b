// cuBLASLt's fast kernels for 16 bits need each line of a matrix to be whole, aligned packs of 16 bytes. Without that,
// as with a vocabulary of 50,257, a product takes up to six times as long. So a large one has its sizes rounded up, and
// the operands that this changes pass through scratch, padded with zeros.
#include <algorithm>
#include <array>
#include <numeric>

#include "kiln/kernel/cuda.cuh"
#include "matmul/cublas.h"

namespace kiln::detail {
namespace {

/// A batch of matrices as lines of neighbouring elements.
struct Lines {
  int64_t count, length;  // of one matrix
  MatrixLayout layout;
};

/// Copies lines to matrices with no gaps, which may be larger or smaller. A thread writes 16 bytes.
template <class Bits>
__global__ void copy_lines(Bits* to, const Bits* from, Lines lines, int64_t total, int64_t length,
                           cuda::Divider by_length, cuda::Divider by_count) {
  constexpr int n = cuda::pack_size<Bits>;
  const int64_t first = cuda::thread_index() * n;
  const auto source_of = [&](int64_t place, int run) -> const Bits* {
    const auto [number, column] = by_length(place);
    const auto [matrix, line] = by_count(number);
    if (place >= total || line >= lines.count || column + run > min(length, lines.length)) return nullptr;
    return from + matrix * lines.layout.batch_stride + line * lines.layout.leading + column;
  };
  if (const Bits* const run = source_of(first, n)) {
    cuda::Pack<Bits, n> values;
#pragma unroll
    for (int i = 0; i < n; ++i) values[i] = run[i];
    return cuda::store(to + first, values);
  }
  for (int64_t place = first; place < min(first + n, total); ++place) {
    const Bits* const element = source_of(place, 1);
    to[place] = element != nullptr ? *element : Bits{0};
  }
}

class PaddedProduct {
 public:
  explicit PaddedProduct(const Call& call) : call_(call), given_(gemm_of(call).value()), padded_(given_) {
    const auto round_up = [](int64_t& size) { size = ceil_div(size, int64_t{8}) * 8; };
    round_up(padded_.n);
    round_up(given_.a.transposed ? padded_.m : padded_.k);
    if (given_.b.transposed) round_up(padded_.k);
    const std::array layouts{&padded_.a, &padded_.b, &padded_.c};
    for (const Operand operand : {a, b, c, bias}) {
      if (operand == bias && given_.bias_alignment == 0) continue;
      const Lines old = lines_of(given_, operand), lines = lines_of(padded_, operand);
      const int64_t alignment =
          std::gcd(int64_t{old.layout.alignment}, 2 * std::gcd(old.layout.leading, old.layout.batch_stride));
      if (alignment == 16 && old.count == lines.count && old.length == lines.length) continue;
      if (operand == bias) {
        padded_.bias_alignment = 16;
      } else {
        *layouts[operand] = {lines.length, lines.length * lines.count, lines.layout.transposed};
        has_single_elements_ = has_single_elements_ || alignment == 2 || old.length % 2 == 1;
      }
      offsets_[operand] = bytes_;
      bytes_ += ceil_div(elements_of(padded_, operand) * size_of(dtype_of(operand)), size_t{256}) * 256;
      ++copies_;
    }
  }

  /// The figures are an H100's, in microseconds. The library is slowest where it cannot even load pairs. For a vector
  /// it has kernels with no tiles.
  bool pays() const {
    constexpr double launch = 2.5, copy_rate = 1.4e6, fast_rate = 260e6;  // bytes, and terms
    const double slow_rate = has_single_elements_ ? 40e6 : 100e6;
    const auto tiled = [](int64_t size) { return static_cast<double>(ceil_div(size, int64_t{64}) * 64); };
    const double terms =
        static_cast<double>(given_.batch) * tiled(given_.m) * tiled(given_.n) * static_cast<double>(given_.k);
    return copies_ > (offsets_[bias] ? 1 : 0) && std::min(given_.m, given_.n) > 1 &&
           terms / slow_rate > terms / fast_rate + copies_ * launch + static_cast<double>(bytes_) / copy_rate;
  }

  size_t scratch() const { return bytes_ + cublas_workspace(call_, padded_, result()); }

  void run() const {
    const GemmOperands given = operands_of(call_);
    const auto read = [&](Operand operand, const void* values) -> const void* {
      if (!offsets_[operand]) return values;
      copy(operand, call_.scratch() + *offsets_[operand], padded_, values, given_);
      return call_.scratch() + *offsets_[operand];
    };
    const GemmOperands own{read(a, given.a), read(b, given.b), offsets_[c] ? call_.scratch() + *offsets_[c] : given.c,
                           read(bias, given.bias)};
    cublas_multiply(call_, padded_, result(), own, bytes_);
    if (offsets_[c]) copy(c, given.c, given_, own.c, padded_);
  }

 private:
  enum Operand : uint8_t { a, b, c, bias };

  static Lines lines_of(const Gemm& gemm, Operand operand) {
    if (operand == bias) return {1, gemm.n, {.leading = 0, .alignment = gemm.bias_alignment}};
    const MatrixLayout layout = std::array{gemm.a, gemm.b, gemm.c}[operand];
    const int64_t rows = operand == b ? gemm.k : gemm.m, columns = operand == a ? gemm.k : gemm.n;
    return layout.transposed ? Lines{columns, rows, layout} : Lines{rows, columns, layout};
  }
  static size_t elements_of(const Gemm& gemm, Operand operand) {
    return gemm.batch * lines_of(gemm, operand).count * lines_of(gemm, operand).length;
  }

  DType dtype_of(Operand operand) const { return operand == c ? call_.output().dtype() : given_.dtype; }
  GemmResult result() const { return dtype_of(c) == given_.dtype ? GemmResult::overwrite : GemmResult::overwrite_wide; }

  void copy(Operand operand, void* to, const Gemm& of_to, const void* from, const Gemm& of_from) const {
    constexpr int threads = 256;
    const Lines lines = lines_of(of_to, operand);
    const auto total = static_cast<int64_t>(elements_of(of_to, operand));
    const auto launch = [&]<class Bits>(Bits* first) {
      cuda::launch(call_, copy_lines<Bits>, {cuda::blocks_for(total, threads * cuda::pack_size<Bits>), threads}, first,
                   static_cast<const Bits*>(from), lines_of(of_from, operand), total, lines.length,
                   cuda::Divider(lines.length), cuda::Divider(lines.count));
    };
    dtype_of(operand) == DType::f32 ? launch(static_cast<uint32_t*>(to)) : launch(static_cast<uint16_t*>(to));
  }

  const Call& call_;
  Gemm given_, padded_;
  std::array<std::optional<size_t>, 4> offsets_;  // in the scratch
  size_t bytes_ = 0;
  int copies_ = 0;
  bool has_single_elements_ = false;
};

bool accepts(const Call& call) {
  const Tensor& out = call.output();
  return size_of(call.input(0).dtype()) == 2 && call.input(0).numel() > 0 && out.numel() > 0 && out.is_contiguous() &&
         is_aligned(out, 16) && gemm_of(call).has_value();
}

const bool has_padding_kernels = [] {
  for (const char* op : product_ops) {
    add_kernel(op, {.name = "cublas_padding",
                    .device = DeviceType::cuda,
                    .priority = 11,
                    .strided = true,
                    .accepts = accepts,
                    .suits = [](const Call& call) { return accepts(call) && PaddedProduct(call).pays(); },
                    .scratch = [](const Call& call) { return PaddedProduct(call).scratch(); },
                    .run = [](const Call& call) { PaddedProduct(call).run(); },
                    .may_overlap = true,
                    .has_epilogue = true});
  }
  return true;
}();

}  // namespace
}  // namespace kiln::detail
