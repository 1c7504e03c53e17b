// A program's global memory, and copies to and from it. Allocations are cut from one range of addresses, far apart and
// never used twice, so that any stray pointer can be traced to the one that it came from.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "simulator/access.h"
#include "simulator/program/program.h"
#include "simulator/symbols.h"
#include "simulator/text.h"

namespace simulator {
namespace {

constexpr size_t range_bytes = size_t{1} << 40;
constexpr size_t allocation_spacing = size_t{1} << 16;

struct Allocation {
  std::string name;
  uintptr_t start;
  size_t bytes;
  Space space;
  std::string freed_at = {};

  std::string place_of(uintptr_t address) const {
    return concat("at byte ", static_cast<int64_t>(address - start), " of ", name);
  }
};

struct Allocations {
  std::map<uintptr_t, Allocation> live, freed;
  size_t used_bytes = 0;
};

uintptr_t range_start = 0, range_next = 0;

/// The one that holds this address, or ends at it. Null if there is none.
const Allocation* holder_in(const std::map<uintptr_t, Allocation>& all, uintptr_t address) {
  const auto after = all.upper_bound(address);
  if (after == all.begin()) return nullptr;
  const Allocation& before = std::prev(after)->second;
  return address - before.start <= before.bytes ? &before : nullptr;
}

bool is_in_range(uintptr_t address) { return address >= range_start && address < range_next; }

/// Whether an index that is somewhat off could lead here from a `__shared__`, `__device__` or `__constant__` variable.
bool is_near_variable(uintptr_t address) {
  const auto is_near = [&](uintptr_t start, size_t bytes) { return address - (start - 1024) < 2 * bytes + 2048; };
  const auto& live = the<Allocations>().live;
  return is_near(reinterpret_cast<uintptr_t>(dynamic_shared_memory), sizeof(dynamic_shared_memory)) ||
         std::ranges::any_of(shared_variables(), [&](const Symbol& each) { return is_near(each.start, each.bytes); }) ||
         std::ranges::any_of(live, [&](const auto& each) { return is_near(each.first, each.second.bytes); });
}

void check_host_access(const Access& access) {
  if (!is_in_range(access.address)) return;
  host_observer = nullptr;  // the program's copy of a template may serve the code below too
  const Allocation* const holder = holder_in(the<Allocations>().live, access.address);
  std::string where;
  if (holder == nullptr) {
    where = locate_stray(access.address);
    if (where.empty()) where = "outside every allocation";
  } else if (holder->space == Space::device) {
    where = holder->place_of(access.address) + ", which is on the GPU: copy it with cudaMemcpy";
  } else if (access.address + access.bytes > holder->start + holder->bytes) {
    where = concat(holder->place_of(access.address), ", which has ", holder->bytes, " bytes");
  }
  if (!where.empty())
    fail(line_of(access.instruction), concat("host code ", verb(access.action), ' ', access.bytes, " bytes ", where));
  host_observer = check_host_access;
}

/// Maps memory with `protection` at `start`, or anywhere if that is 0.
uintptr_t map_memory(uintptr_t start, size_t bytes, int protection) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (start != 0 ? MAP_FIXED : 0);
  void* const memory = mmap(reinterpret_cast<void*>(start), bytes, protection, flags, -1, 0);
  if (memory == MAP_FAILED) fail("", concat("the system refused the simulator ", bytes, " bytes of addresses"));
  return reinterpret_cast<uintptr_t>(memory);
}

cudaError_t release(const char* function, void* pointer, bool is_pinned, const Site& site) {
  if (pointer == nullptr) return cudaSuccess;
  auto& [live, freed, used_bytes] = the<Allocations>();
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  if (const auto old = freed.find(address); old != freed.end())
    fail(text_of(site), concat(function, " of ", old->second.name, ", which was freed at ", old->second.freed_at));
  const auto found = live.find(address);
  if (found == live.end() || !is_in_range(address) || (found->second.space == Space::pinned) != is_pinned)
    fail(text_of(site),
         concat(function, " of a pointer that ", is_pinned ? "cudaMallocHost" : "cudaMalloc", " did not give"));
  cudaDeviceSynchronize();
  map_memory(address, found->second.bytes, PROT_NONE);
  used_bytes -= found->second.bytes;
  found->second.freed_at = text_of(site);
  freed.insert(live.extract(found));
  return cudaSuccess;
}

enum class Side { host, device, either };

/// Ends the program unless these bytes lie on that side, and within their allocation. Gives that, or null for the
/// host's ordinary memory. `deed` is such as "cudaMemcpy writes".
const Allocation* check_span(const char* deed, const void* start, size_t bytes, Side side, const Site& site) {
  const auto address = reinterpret_cast<uintptr_t>(start);
  const auto refuse = [&](const std::string& where) {
    fail(text_of(site), concat(deed, ' ', bytes, " bytes ", where));
  };
  const Allocation* const holder = holder_in(the<Allocations>().live, address);
  if (holder == nullptr) {
    const bool is_stray = start == nullptr || is_in_range(address);
    const std::string where = is_stray ? locate_stray(address) : "in the host's memory, where it needs the GPU's";
    if (is_stray || side == Side::device) refuse(where.empty() ? "outside every allocation" : where);
  } else if (side == Side::host && holder->space == Space::device) {
    refuse(holder->place_of(address) + ", which is on the GPU, where it needs the host's memory");
  } else if (bytes > holder->start + holder->bytes - address) {
    refuse(concat(holder->place_of(address), ", which has ", holder->bytes, " bytes"));
  }
  return holder;
}

}  // namespace

cudaError_t allocate(void** pointer, size_t bytes, Space space, Site site) {
  if (pointer == nullptr)
    fail(text_of(site), "an allocation needs the address of a pointer, as in cudaMalloc(&x, bytes)");
  *pointer = nullptr;
  if (bytes == 0) return cudaSuccess;
  if (range_start == 0) range_start = range_next = map_memory(0, range_bytes, PROT_NONE);
  Allocations& all = the<Allocations>();
  const uintptr_t start = (range_next / allocation_spacing + 2) * allocation_spacing;
  if (bytes > cudaDeviceProp().totalGlobalMem - all.used_bytes ||
      start + bytes + allocation_spacing > range_start + range_bytes)
    return remember(cudaErrorMemoryAllocation);
  range_next = start + bytes + allocation_spacing;
  // New memory holds rubbish. Here that is NaN, which shows in the result.
  *pointer = std::memset(reinterpret_cast<void*>(map_memory(start, bytes, PROT_READ | PROT_WRITE)), 0xFF, bytes);
  all.live.emplace(start, Allocation{"the memory allocated at " + text_of(site), start, bytes, space});
  all.used_bytes += bytes;
  host_observer = check_host_access;
  return cudaSuccess;
}

bool add_variable(const char* name, const volatile void* start, size_t bytes, Space space) {
  const auto address = reinterpret_cast<uintptr_t>(start);
  the<Allocations>().live.insert_or_assign(address, Allocation{concat('`', name, '`'), address, bytes, space});
  return true;
}

std::vector<Buffer> live_buffers() {
  std::vector<Buffer> buffers;
  for (const auto& [start, each] : the<Allocations>().live) {
    const bool is_global = each.space != Space::constant;
    buffers.push_back({each.name, reinterpret_cast<const void*>(start), each.bytes, is_global, is_global});
  }
  return buffers;
}

std::string locate_stray(uintptr_t address) {
  if (address < allocation_spacing) return "through a null pointer";
  if (const Allocation* const old = holder_in(the<Allocations>().freed, address))
    return concat(old->place_of(address), ", which was freed at ", old->freed_at);
  if (is_in_range(address) || is_near_variable(address)) return {};
  return "outside the GPU's memory: a kernel needs pointers from cudaMalloc, and indices within their size";
}

}  // namespace simulator

cudaError_t cudaFree(void* pointer, simulator::Site site) {
  return simulator::release("cudaFree", pointer, false, site);
}
cudaError_t cudaFreeHost(void* pointer, simulator::Site site) {
  return simulator::release("cudaFreeHost", pointer, true, site);
}

cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  *total_bytes = cudaDeviceProp().totalGlobalMem;
  *free_bytes = *total_bytes - simulator::the<simulator::Allocations>().used_bytes;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream,
                            simulator::Site site) {
  using namespace simulator;
  if (bytes == 0) return cudaSuccess;
  const auto side = [&](cudaMemcpyKind if_device) {
    if (kind == cudaMemcpyDefault) return Side::either;
    return kind == if_device || kind == cudaMemcpyDeviceToDevice ? Side::device : Side::host;
  };
  const bool is_to_ordinary = check_span("cudaMemcpy writes", to, bytes, side(cudaMemcpyHostToDevice), site) == nullptr;
  // The GPU cannot reach the host's ordinary memory later: a copy from it is taken now, and one to it is waited for.
  if (check_span("cudaMemcpy reads", from, bytes, side(cudaMemcpyDeviceToHost), site) == nullptr) {
    enqueue(stream, [to, staged = std::string(static_cast<const char*>(from), bytes)] {
      staged.copy(static_cast<char*>(to), staged.size());
    });
  } else {
    enqueue(stream, [=] { std::memmove(to, from, bytes); });
  }
  return is_to_ordinary ? cudaStreamSynchronize(stream) : cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, simulator::Site site) {
  cudaMemcpyAsync(to, from, bytes, kind, nullptr, site);
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream, simulator::Site site) {
  if (bytes == 0) return cudaSuccess;
  simulator::check_span("cudaMemset writes", to, bytes, simulator::Side::device, site);
  simulator::enqueue(stream, [=] { std::memset(to, value, bytes); });
  return cudaSuccess;
}

cudaError_t cudaMemset(void* to, int value, size_t bytes, simulator::Site site) {
  cudaMemsetAsync(to, value, bytes, nullptr, site);
  return cudaStreamSynchronize(nullptr);
}
