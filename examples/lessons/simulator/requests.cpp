#include "simulator/requests.h"

#include <algorithm>
#include <span>

namespace simulator {
namespace {

using Request = WarpRequests::Request;

constexpr int banks = 32;
constexpr size_t bank_bytes = 4;

/// The different pieces of memory, of `piece_bytes` each, in which the lanes' accesses start. `store` holds them.
std::span<uintptr_t> pieces(std::span<const uintptr_t> addresses, size_t piece_bytes, Request& store) {
  auto end = store.begin();
  for (const uintptr_t address : addresses) {
    if (address != 0) *end++ = address / piece_bytes;
  }
  std::sort(store.begin(), end);
  return {store.begin(), std::unique(store.begin(), end)};
}

// An aligned access never straddles two sectors.
void count_global(const Request& request, GlobalTraffic& traffic) {
  Request store;
  ++traffic.requests;
  traffic.sectors += std::ssize(pieces(request, sector_bytes, store));
}

/// Whether each lane wants what the lane at `distance` from it wants.
bool is_paired(const Request& request, int distance) {
  for (int lane = 0; lane < warp_size; ++lane) {
    const uintptr_t own = request[lane], other = request[lane ^ distance];
    if (own != 0 && other != 0 && own != other) return false;
  }
  return true;
}

// A pass carries 128 bytes, so accesses of 8 bytes go by half warps and those of 16 by quarters; a load whose lanes
// agree in pairs takes twice as many lanes at a time. Lanes that want the same word share it. Wide accesses are
// aligned, so two of them clash either in their first bank or in none.
void count_shared(const Request& request, size_t bytes, bool is_store, SharedTraffic& traffic) {
  size_t lanes = banks * bank_bytes / std::max(bytes, bank_bytes);
  if (lanes < warp_size && !is_store && (is_paired(request, 1) || is_paired(request, 2))) lanes *= 2;
  ++traffic.requests;
  for (size_t first = 0; first < warp_size; first += lanes) {
    Request store;
    std::array<int, banks> words_in = {};
    for (const uintptr_t word : pieces({&request[first], lanes}, bank_bytes, store)) ++words_in[word % banks];
    const int passes = std::ranges::max(words_in);
    traffic.passes += passes;
    traffic.conflicts += std::max(passes - 1, 0);
  }
}

}  // namespace

void WarpRequests::add(int lane, const Access& access, bool is_shared) {
  const bool is_store = access.action == Action::store;
  Instruction& instruction = instructions_[access.instruction * 4 + (is_store ? 2 : 0) + (is_shared ? 1 : 0)];
  if (instruction.requests.empty()) {
    instruction.bytes = access.bytes;
    instruction.is_store = is_store;
    instruction.is_shared = is_shared;
    used_.push_back(&instruction);
  }
  const size_t visit = instruction.visits[lane]++;
  if (visit == instruction.requests.size()) instruction.requests.emplace_back();
  instruction.requests[visit][lane] = access.address;
}

void WarpRequests::count_into(Counts& counts) {
  for (Instruction* instruction : used_) {
    const bool is_store = instruction->is_store;
    for (const Request& request : instruction->requests) {
      if (instruction->is_shared) {
        count_shared(request, instruction->bytes, is_store, is_store ? counts.shared_stores : counts.shared_loads);
      } else {
        count_global(request, is_store ? counts.stores : counts.loads);
      }
    }
    instruction->requests.clear();
    instruction->visits = {};
  }
  used_.clear();
}

}  // namespace simulator
