#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "kiln/stream.h"

/// Compiles CUDA source while the program runs, through NVRTC. All of it may be called from several threads.
namespace kiln::detail::rtc {

/// A file that the source may include.
struct Header {
  const char* name;
  const char* text;
};

/// C++20 in which every function is a device function, with no standard library.
struct Source {
  std::string text;
  std::span<const Header> headers = {};
  std::vector<std::string> options = {};
  std::string file = "generated.cu";  // what messages call it
  /// Kernels that are not `extern "C"`, as C++ names them, such as "scale<float>". Templates are instantiated for
  /// these.
  std::vector<std::string> expressions = {};
};

/// Why NVRTC cannot be opened; empty if it can. It needs no GPU, and is not opened until it is asked for.
std::string why_unavailable();

/// The machine code for GPUs of this compute capability (90 for 9.0), or PTX for one newer than NVRTC. It is kept for
/// the life of the process, and on disk. An error, with NVRTC's log, if it does not compile.
const std::string& compile(const Source& source, int compute_capability);

/// The names that the source's `expressions` have in its code.
std::vector<std::string> symbols_of(const Source& source, int compute_capability);

/// The folder of headers such as <cuda_fp16.h>, where they are installed beside NVRTC.
std::string toolkit_headers();

/// How often NVRTC has run in this process, which is how often both caches missed.
int64_t compilation_count();

// The rest needs a GPU.

/// A loaded kernel, which is never unloaded.
struct Function {
  void* handle = nullptr;
  int most_threads = 0;     // in a block, for the registers that it uses
  size_t shared_bytes = 0;  // that it declares with a size
};

/// Compiles and loads the source for this GPU, unless that was done, and finds a kernel in it. Call it before a
/// capture.
Function load(const Source& source, Device device, const char* kernel);

/// What goes between `<<<` and `>>>`, less the stream.
struct Grid {
  std::array<unsigned, 3> blocks, threads;
  unsigned shared_bytes = 0;  // up to all that the GPU has for a block
};

/// Queues a kernel on the GPU for which it was loaded, which must be current. `arguments` holds the address of each.
/// `starts_early` is for a kernel that itself waits for the one before it.
void launch(Function function, const Grid& grid, void** arguments, const Stream& stream, bool starts_early = false);

}  // namespace kiln::detail::rtc
