#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kiln/kernel/call.h"

/// An *epilogue* is elementwise work on a kernel's first output, done while each part of that is still in registers or
/// in the cache. `compile` makes epilogues, and this is all that a kernel knows of them.
///
/// That output has no gaps, and an element's *place* is its distance from the first, in elements.
namespace kiln::detail {

/// The blocks of a launch on a GPU, and the dynamic shared memory of each.
struct BlockGrid {
  unsigned x = 1, y = 1;
  size_t shared_bytes = 0;
};

class Epilogue {
 public:
  /// Does the work for `count` elements from place `first` on, whose last values the kernel has just written. It may
  /// overwrite them. Each place must be given once, and long runs are the fastest.
  using Finisher = std::function<void(int64_t first, int64_t count)>;

  virtual ~Epilogue() = default;

  /// On the CPU: a finisher for one thread.
  virtual Finisher finisher() const = 0;
  /// On a GPU: queues the plan's body number `body`. `arguments` points to its first argument.
  virtual void launch(size_t body, const BlockGrid& grid, const void* arguments) const = 0;
};

/// A device function that is all of a CUDA kernel. It takes a struct of arguments and a store, which
/// <kiln/detail/stores.cuh> describes, and it calls `cuda::wait_for_earlier_kernels`.
struct KernelBody {
  std::string function;   // with any template arguments but the store's type, as seen from namespace kiln::detail
  std::string arguments;  // the struct's type
  unsigned threads;
  int blocks_per_multiprocessor = 1;  // that its registers must leave room for
  int cluster = 1;                    // the neighbouring blocks that run together
};

/// A *load* is the elementwise work that makes a GPU kernel's first input, done as the kernel reads that. The input has
/// no gaps either, and its elements have places. This is what a load would do for each.
struct LoadWork {
  int operations;  // as many additions would take as long
  bool stores;     // others need what it computes
};

/// How to run one call with an epilogue.
struct EpiloguePlan {
  std::string name;  // as a kernel's
  /// Its call has the scratch, the stream and the tickets. On a GPU it must not ask for the first output's address,
  /// since the epilogue may need no memory for that.
  std::function<void(const Call&, const Epilogue&)> run;
  size_t scratch = 0;

  // For a GPU.
  std::string header = {};  // that defines the bodies; cmake/embed.cmake must list it and all that it includes
  std::vector<KernelBody> bodies = {};
  int width = 1;  // a power of two that divides the length of each pack, and each place and count given to the store

  /// Whether the bodies can take this load as a third argument, and gain by it. The call then has no first input.
  std::function<bool(const LoadWork&)> takes_load = {};
  int load_width = 1;  // as `width`, for the load

  int64_t held_tiles = 0;  // unless 0, the one body has so many blocks, and each gives the store a whole tile
};

/// What an epilogue would save. With no launch it only writes the output, for a kernel that is faster as it is.
struct Savings {
  int launches = 0;
  double bytes = 0;  // of memory traffic
};

/// An epilogue that reads several columns of a row together.
struct HeldWork {
  int64_t columns = 1;      // a tile's width must be a multiple of this, unless it has whole rows
  double microseconds = 0;  // an estimate of the launches that it would else be
  double bytes = 0;         // of the output, which those would read
};

/// What an op offers to the calls whose kernel declares `has_epilogue`.
struct EpilogueHost {
  /// The sum of input `input` over all its dimensions but `kept_dim`, as a bias's gradient is.
  struct SideSum {
    size_t input;
    int kept_dim;
  };

  /// None if the call cannot take an epilogue, or if that would cost as much as it saves. It may be asked several
  /// times, and sees no values.
  std::function<std::optional<EpiloguePlan>(const Call& call, const Savings& savings)> plan;
  /// The sum that its kernels can take on the way. A call that asks for it has a further output, which is contiguous,
  /// and of the input's dtype or of its compute dtype.
  std::optional<SideSum> side_sum = {};
  /// As `plan`, on a GPU, for an epilogue that reads 2, 3 or 4 *gates*: the equal parts of each row of a contiguous
  /// output, as a recurrent cell or a gated linear unit does. The kernel then interleaves the columns, so that
  /// neighbouring places hold the same column of each gate. Three gates are followed by a place that is not used.
  std::function<std::optional<EpiloguePlan>(const Call& call, const Savings& savings, int gates)> plan_gated = {};
  /// As `plan`, on a GPU, for an epilogue that reduces along runs of a row, or pairs their columns, as a norm or a
  /// rotation does. The kernel then *holds* each finished tile of a contiguous output in shared memory.
  std::function<std::optional<EpiloguePlan>(const Call& call, const HeldWork& work)> plan_holding = {};
  /// Whether a call may ask, by a further output of f32 [2, channels], for the *moments* of its first output: the mean
  /// and the variance of each entry of dimension 1, as a batch norm needs them.
  bool takes_moments = false;
};

void add_epilogue_host(std::string_view op, DeviceType device, EpilogueHost host);

/// Null unless the call's op has one, and its kernel declares `has_epilogue`.
const EpilogueHost* epilogue_host_of(const Call& call);

}  // namespace kiln::detail
