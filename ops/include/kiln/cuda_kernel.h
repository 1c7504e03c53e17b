#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kiln/ops/operand.h"

namespace kiln {
namespace detail {
class SourceKernel;
}

/// A count of blocks or of threads along x, y and z.
struct Dim3 {
  Dim3(int64_t along_x = 1, int64_t along_y = 1, int64_t along_z = 1) : x(along_x), y(along_y), z(along_z) {}

  int64_t x, y, z;
};

/// What goes between `<<<` and `>>>`, less the stream, which is the current one.
struct LaunchOptions {
  Dim3 grid;                 ///< The blocks. With none, nothing runs.
  Dim3 block;                ///< The threads in each.
  int64_t shared_bytes = 0;  ///< The size of the kernel's `extern __shared__` array, up to all that the GPU has.
};

/// A `__global__` function that NVRTC compiles from its source while the program runs.
///
///     const CudaKernel scale("__global__ void scale(const float* x, float* y, float by) { ... }", "scale");
///     scale({.grid = 4, .block = 256}, {x, y, 0.5});
///
/// It is a handle: copies are cheap, and the same source is compiled only once.
class CudaKernel {
 public:
  /// Compiles the kernel `name`, such as "scale" or "mine::scale<float>", with NVRTC's `options`, such as "-DTILE=16".
  /// That needs no GPU. If it fails, the error has NVRTC's messages.
  CudaKernel(const std::string& source, const std::string& name, const std::vector<std::string>& options = {});
  /// The same for the source in a file, which may include those beside it.
  static CudaKernel from_file(const std::string& path, const std::string& name,
                              const std::vector<std::string>& options = {});

  /// Queues the kernel, with a tensor for each pointer and a number for each other parameter, whose types must fit.
  /// A pointer gets contiguous elements, or null for an undefined tensor. Unless it points to const, its tensor counts
  /// as written in place. The tape records nothing: for a gradient, call this inside a `CustomGradient`.
  void operator()(const LaunchOptions& launch, const std::vector<Operand>& arguments) const;

  /// The name and the types of the parameters, such as "scale(const float*, float*, float)".
  const std::string& signature() const;

 private:
  explicit CudaKernel(const detail::SourceKernel& kernel) : kernel_(&kernel) {}

  const detail::SourceKernel* kernel_;
};

}  // namespace kiln
