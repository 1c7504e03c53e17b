#include <algorithm>
#include <atomic>
#include <future>
#include <map>
#include <set>
#include <thread>

#include "../region/region.h"
#include "epilogue.h"
#include "kiln/detail/gpu.h"
#include "kiln/detail/launch.cuh"
#include "tiling.h"

namespace kiln::detail {
namespace {

int capability_of(Device device) { return gpu::properties(device).compute_capability; }

Device device_of(const Fusion& fusion) { return fusion.formulas.front().device; }
Device device_of(const Region& region) { return region.device; }

/// The texts that do not compile, each with its error.
using Errors = std::map<std::string, std::string>;

/// Fills the cache of compiled code from several threads.
template <class Owner>
Errors compile_side_by_side(const std::vector<Owner*>& owners) {
  std::set<std::string_view> seen;
  std::vector<std::pair<const rtc::Source*, int>> jobs;
  for (const Owner* owner : owners) {
    if (seen.insert(owner->kernel.source.text).second)
      jobs.emplace_back(&owner->kernel.source, capability_of(device_of(*owner)));
  }
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    Errors failed;
    for (size_t job = next++; job < jobs.size(); job = next++) {
      try {
        rtc::compile(*jobs[job].first, jobs[job].second);
      } catch (const Error& error) {
        failed.emplace(jobs[job].first->text, error.what());
      }
    }
    return failed;
  };
  std::vector<std::future<Errors>> others;
  for (size_t i = 1; i < std::min<size_t>(jobs.size(), std::thread::hardware_concurrency()); ++i)
    others.push_back(std::async(std::launch::async, work));
  Errors failed = work();
  for (auto& other : others) failed.merge(other.get());
  return failed;
}

void load_functions(Fusion& fusion) {
  const auto load = [&](const std::string& name) {
    return rtc::load(fusion.kernel.source, fusion.formulas.front().device, name.c_str());
  };
  if (fusion.host == nullptr) {
    fusion.function = load("fused");
    return;
  }
  for (size_t i = 0; i < fusion.host->plan.bodies.size(); ++i)
    fusion.host->functions.push_back(load(concat("fused", i)));
}

/// The error of a load, as where the driver is too old for what NVRTC made; empty if there is none.
std::string failure_of(const std::function<void()>& load) {
  try {
    load();
    return {};
  } catch (const OutOfMemory&) {  // it may pass, and so must not decide what the plan fuses
    throw;
  } catch (const Error& error) {
    return error.what();
  }
}

std::vector<uint64_t> words_of(const Call& call, const FusedKernel& kernel) {
  std::vector<uint64_t> words = kernel.words;
  size_t input = call.inputs().size() - kernel.address_words.size();  // a host's operands come first
  for (const size_t word : kernel.address_words) {
    if (call.has_input(input)) words[word] = reinterpret_cast<uintptr_t>(call.input(input).raw_data());
    ++input;
  }
  return words;
}

void launch_generated(const Call& call, rtc::Function function, const BlockGrid& grid, unsigned threads,
                      void** arguments) {
  const rtc::Grid sizes = {{grid.x, grid.y, 1}, {threads, 1, 1}, static_cast<unsigned>(grid.shared_bytes)};
  rtc::launch(function, sizes, arguments, call.stream(), can_start_early(capability_of(call.device())));
}

}  // namespace

std::vector<FusionFailure> KernelLoader::load(const std::vector<std::shared_ptr<Fusion>>& fusions) const {
  std::vector<Fusion*> on_gpu;
  for (const std::shared_ptr<Fusion>& fusion : fusions) {
    if (fusion->formulas.front().device.is_cuda()) on_gpu.push_back(fusion.get());
  }
  // Those with a host take longest to compile, so they start first.
  std::ranges::stable_partition(on_gpu, [](const Fusion* fusion) { return fusion->host != nullptr; });
  for (Fusion* fusion : on_gpu) fusion->kernel = generate_kernel(*fusion);
  const Errors errors = compile_side_by_side(on_gpu);
  std::vector<FusionFailure> failed;
  for (Fusion* fusion : on_gpu) {
    const auto error = errors.find(fusion->kernel.source.text);
    const std::string reason = error != errors.end() ? error->second : failure_of([&] { load_functions(*fusion); });
    if (!reason.empty()) failed.push_back({fusion, reason});
  }
  return failed;
}

RegionKernels::RegionKernels(const std::vector<Call>& calls) {
  for (const Call& call : calls) {
    Region* const region = region_of(call);
    if (region == nullptr || !call.device().is_cuda()) continue;
    region->kernel = generate_kernel(*region, call.inputs());
    regions_.push_back(region);
  }
  if (!regions_.empty()) compiled_ = std::async(std::launch::async, [this] { compile_side_by_side(regions_); });
}

std::string RegionKernels::load() {
  if (compiled_.valid()) compiled_.get();
  return failure_of([&] {
    for (Region* region : regions_) region->function = rtc::load(region->kernel.source, region->device, "fused");
  });
}

void run_generated(const Call& call) {
  const Region* const region = region_of(call);
  const FusedKernel& kernel = region != nullptr ? region->kernel : fusion_of(call)->kernel;
  std::vector<uint64_t> words = words_of(call, kernel);
  void* arguments[] = {words.data()};
  if (region == nullptr)
    return launch_generated(call, fusion_of(call)->function, {kernel.blocks}, GpuTile::threads, arguments);
  launch_generated(call, region->function, {kernel.blocks, 1, region->shared_bytes}, 32 * region->shape.warps(),
                   arguments);
}

void launch_hosted(const Call& fused, size_t body, const BlockGrid& grid, const void* arguments) {
  const Host& host = *fusion_of(fused)->host;
  std::vector<uint64_t> words = words_of(fused, fusion_of(fused)->kernel);
  void* both[] = {const_cast<void*>(arguments), words.data()};
  launch_generated(fused, host.functions[body], grid, host.plan.bodies[body].threads, both);
}

}  // namespace kiln::detail
