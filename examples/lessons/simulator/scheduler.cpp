// Runs a grid: one block at a time, in it one warp at a time, and in that each lane until it has to wait for others.
#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <numeric>
#include <random>
#include <span>
#include <utility>

#include "simulator/fiber.h"
#include "simulator/memory.h"
#include "simulator/requests.h"
#include "simulator/symbols.h"
#include "simulator/text.h"

namespace simulator {

Position position;
alignas(shared_spacing) std::byte dynamic_shared_memory[size_t{48} << 10];
void (*host_observer)(const Access& access) = nullptr;

namespace {

constexpr size_t most_threads = 1024;

enum class State { ready, at_barrier, at_syncwarp, at_shuffle, at_ballot, finished };

struct Thread {
  Fiber* fiber;
  int number;  // in its block
  State state = State::ready;
  int line = 0;       // of its barrier
  unsigned mask = 0;  // the lanes that it waits for
  int source = 0;     // the lane that it shuffles from
  uint64_t brought = 0;
  uint64_t received = 0;
};

/// A store to global memory where another thread has stored. That is harmless if it changes nothing, as when many
/// threads raise one flag, which shows only after it is done.
struct Overwrite {
  Access access;
  const Memory::Region* region;
  Memory::Touch other;
  std::array<std::byte, 16> old = {};
};

size_t volume(dim3 size) { return size_t{size.x} * size.y * size.z; }

uint3 index_in(dim3 size, size_t number) {
  return {static_cast<unsigned>(number % size.x), static_cast<unsigned>(number / size.x % size.y),
          static_cast<unsigned>(number / size.x / size.y)};
}

std::string text_of(uint3 index) { return concat('(', index.x, ", ", index.y, ", ", index.z, ')'); }

std::string kernel_of(const Job& job) { return job.name != nullptr ? job.name : kernel_name(job.kernel); }

class Launch;
Setting setting;
Launch* current_launch = nullptr;
Thread* running = nullptr;  // only while its kernel's own code runs

class Launch {
 public:
  Launch(const Job& job, const Grid& grid)
      : job_(job),
        grid_(grid),
        memory_(setting.buffers, grid.shared_bytes, static_cast<int>(volume(grid.threads))),
        counts_(setting.counts != nullptr ? *setting.counts : unwanted_counts_) {
    static std::deque<Fiber> fibers;
    while (fibers.size() < volume(grid.threads)) fibers.emplace_back();
    for (size_t i = 0; i < volume(grid.threads); ++i) threads_.push_back({&fibers[i], static_cast<int>(i)});
  }

  void run() {
    order_.resize(volume(grid_.blocks));
    std::iota(order_.begin(), order_.end(), 0);
    if (setting.block_order != 0) std::shuffle(order_.begin(), order_.end(), std::mt19937(setting.block_order));
    position.blocks = grid_.blocks;
    position.threads = grid_.threads;
    ++counts_.launches;
    for (const size_t block : order_) run_block(block);
  }

  /// Called on the thread's fiber, to which it does not return if the access is wrong.
  void check(Thread& thread, const Access& access) {
    if (access.action == Action::load &&
        access.address - reinterpret_cast<uintptr_t>(job_.arguments) < job_.argument_bytes)
      return;
    Memory::Region* const region = memory_.find(access);
    if (region == nullptr && access.action == Action::load && is_constant(access.address)) return;
    find_fault(thread, access, region);
    if (fault_) thread.fiber->yield();
    if (access.action == Action::atomic) {
      ++counts_.atomics;
    } else if (setting.counts != nullptr && region->is_counted) {
      requests_.add(thread.number % warp_size, access, region->is_shared);
    }
  }

  Memory& memory() { return memory_; }

 private:
  std::string name_of(int thread) const { return "thread " + text_of(index_in(grid_.threads, thread)); }

  std::string report(const char* kind, const Thread& thread, const std::string& what) const {
    return concat(kind, " in ", kernel_of(job_), ": ", name_of(thread.number), " of block ", text_of(position.block),
                  ' ', what);
  }

  Fault access_fault(const char* kind, const Thread& thread, const Access& access, const std::string& where) const {
    return Fault(report(kind, thread, concat(verb(access.action), ' ', access.bytes, " bytes ", where)),
                 access.instruction);
  }

  static std::string place(const Access& access, const Memory::Region& region) {
    return concat("at byte ", access.address - region.start, " of ", region.name);
  }

  Fault race(const Thread& thread, const Access& access, const Memory::Region& region, Memory::Touch other) const {
    const std::string block = text_of(index_in(grid_.blocks, order_[memory_.turn_of(other)]));
    const bool is_own = block == text_of(position.block);
    return access_fault(
        region.is_shared ? "shared-memory race" : "global-memory race", thread, access,
        concat(place(access, region), ", which ", name_of(other.thread), is_own ? "" : " of block " + block, ' ',
               verb(other.action), is_own ? ", with no barrier between them" : ", and blocks run in any order"));
  }

  void find_fault(const Thread& thread, const Access& access, Memory::Region* region) {
    if (region == nullptr) {
      const std::string where = setting.locate != nullptr ? setting.locate(access.address) : "";
      fault_ = access_fault("out of bounds", thread, access, where.empty() ? memory_.describe_stray(access) : where);
    } else if (const size_t excess = access.address & (access.bytes - 1); excess != 0) {
      fault_ = access_fault(
          "misaligned access", thread, access,
          concat(place(access, *region), ", an address that is ", excess, " past a multiple of ", access.bytes));
    } else if (const auto other = region->finds_races ? memory_.touch(*region, access, thread.number) : std::nullopt) {
      if (region->is_shared || access.action != Action::store || other->action != Action::store) {
        fault_ = race(thread, access, *region, *other);
      } else {
        overwrites_.push_back({access, region, *other});
        std::memcpy(overwrites_.back().old.data(), reinterpret_cast<const void*>(access.address), access.bytes);
      }
    }
  }

  static void run_thread() {
    current_launch->job_.run(current_launch->job_.arguments);
    running->state = State::finished;
  }

  void run_block(size_t block) {
    position.block = index_in(grid_.blocks, block);
    memory_.start_block();
    ++counts_.blocks;
    for (Thread& thread : threads_) {
      thread.fiber->reset(run_thread);
      thread.state = State::ready;
    }
    do {
      for (size_t first = 0; first < threads_.size(); first += warp_size)
        run_warp({&threads_[first], std::min<size_t>(warp_size, threads_.size() - first)});
    } while (pass_barrier());
  }

  /// Runs until every lane has finished or is at a barrier.
  void run_warp(std::span<Thread> warp) {
    for (bool goes_on = true; goes_on;) {
      for (Thread& thread : warp) {
        if (thread.state == State::ready) resume(thread);
      }
      requests_.count_into(counts_);
      goes_on = false;
      for (const Thread& thread : warp) {
        if (waits_for_lanes(thread) && absent_lane(warp, thread) == nullptr) {
          exchange(warp, thread.state, thread.mask);
          goes_on = true;
        }
      }
    }
    if (const auto stuck = std::ranges::find_if(warp, waits_for_lanes); stuck != warp.end()) {
      throw Fault(report("shuffle or __syncwarp not reached by all lanes", *stuck,
                         concat("waits for ", name_of(absent_lane(warp, *stuck)->number),
                                ", which is in its mask but waits elsewhere")));
    }
  }

  void resume(Thread& thread) {
    position.thread = index_in(grid_.threads, thread.number);
    running = &thread;
    thread.fiber->resume();
    running = nullptr;
    if (fault_) throw Fault(*fault_);
    for (const auto& [access, region, other, old] : overwrites_) {
      if (std::memcmp(old.data(), reinterpret_cast<const void*>(access.address), access.bytes) != 0)
        throw race(thread, access, *region, other);
    }
    overwrites_.clear();
    if (waits_for_lanes(thread) && !is_in(thread.mask, thread))
      throw Fault(report("wrong mask", thread, "is not in the mask of its own shuffle or __syncwarp"));
  }

  static bool is_in(unsigned mask, const Thread& thread) { return (mask >> thread.number % warp_size & 1) != 0; }

  static bool waits_for_lanes(const Thread& thread) {
    return thread.state == State::at_syncwarp || thread.state == State::at_shuffle || thread.state == State::at_ballot;
  }

  /// A lane that `waiting` still waits for. As on a GPU, none waits for a lane that has finished.
  static const Thread* absent_lane(std::span<Thread> warp, const Thread& waiting) {
    for (const Thread& other : warp) {
      const bool is_there = other.state == waiting.state && other.mask == waiting.mask;
      if (is_in(waiting.mask, other) && !is_there && other.state != State::finished) return &other;
    }
    return nullptr;
  }

  void exchange(std::span<Thread> warp, State kind, unsigned mask) {
    unsigned present = 0, votes = 0;
    for (size_t lane = 0; lane < warp.size(); ++lane) {
      if (!is_in(mask, warp[lane]) || warp[lane].state != kind) continue;
      present |= 1U << lane;
      if (warp[lane].brought != 0) votes |= 1U << lane;
    }
    if (kind == State::at_syncwarp) memory_.sync_lanes(warp[0].number, present);
    if (kind == State::at_shuffle) ++counts_.shuffles;
    for (Thread& thread : warp) {
      if (!is_in(present, thread)) continue;
      thread.state = State::ready;
      thread.received = votes;
      // What comes from a lane that is not there is undefined on a GPU, and NaN here.
      if (kind == State::at_shuffle)
        thread.received = (present >> thread.source & 1) != 0 ? warp[thread.source].brought : ~uint64_t{0};
    }
  }

  /// Lets the block go on from its barrier. False if it has finished.
  bool pass_barrier() {
    const auto waiting = std::ranges::find(threads_, State::at_barrier, &Thread::state);
    if (waiting == threads_.end()) return false;
    uint64_t votes = 0;
    for (const Thread& thread : threads_) {
      votes += thread.brought;
      if (thread.state == State::at_barrier && thread.line == waiting->line) continue;
      const std::string deed =
          thread.state == State::finished ? "has returned" : concat("is at the one on line ", thread.line);
      throw Fault(report(
          "barrier not reached by all threads", thread,
          concat(deed, ", while ", name_of(waiting->number), " waits at the __syncthreads on line ", waiting->line)));
    }
    for (Thread& thread : threads_) {
      thread.state = State::ready;
      thread.received = votes;
    }
    memory_.sync_block();
    ++counts_.barriers;
    return true;
  }

  const Job& job_;
  const Grid& grid_;
  Memory memory_;
  Counts unwanted_counts_;
  Counts& counts_;
  WarpRequests requests_;
  std::vector<Thread> threads_;
  std::vector<size_t> order_;  // of the blocks
  std::vector<Overwrite> overwrites_;
  std::optional<Fault> fault_;
};

/// Stops the running thread until the others have come, and gives what they leave it.
uint64_t wait(State state, unsigned mask, uint64_t brought) {
  Thread& thread = *running;
  thread.state = state;
  thread.mask = mask;
  thread.brought = brought;
  thread.fiber->yield();
  return thread.received;
}

}  // namespace

void configure(Setting new_setting) { setting = std::move(new_setting); }

void run_grid(const Job& job, const Grid& grid) {
  const auto require = [&](bool condition, const char* rule) {
    if (condition) return;
    throw Fault(concat("invalid launch of ", kernel_of(job), " with ",
                       text_of({grid.blocks.x, grid.blocks.y, grid.blocks.z}), " blocks of ",
                       text_of({grid.threads.x, grid.threads.y, grid.threads.z}), " threads: ", rule));
  };
  require(volume(grid.threads) > 0 && volume(grid.threads) <= most_threads && grid.threads.z <= 64,
          "a block has 1 to 1024 threads, and at most 64 along z");
  require(volume(grid.blocks) > 0 && grid.blocks.x <= INT32_MAX && std::max(grid.blocks.y, grid.blocks.z) <= 65535,
          "a grid has at least one block, fewer than 2^31 along x, and at most 65535 along y and z");
  require(grid.shared_bytes <= sizeof(dynamic_shared_memory), "a block has at most 48 KiB of shared memory");
  Launch launch(job, grid);
  current_launch = &launch;
  launch.run();
}

bool is_observing() { return running != nullptr; }

void observe(const Access& access) {
  // A thread's own variables and its indices would be in registers.
  Thread* const thread = running;
  if (thread == nullptr) {
    if (host_observer != nullptr) host_observer(access);
    return;
  }
  running = nullptr;
  if (!thread->fiber->holds(access.address) &&
      access.address - reinterpret_cast<uintptr_t>(&position) >= sizeof(position))
    current_launch->check(*thread, access);
  running = thread;
}

const char* verb(Action action) {
  return action == Action::load ? "reads" : action == Action::store ? "writes" : "atomically updates";
}

void note_atomic(const void* address, size_t bytes, const void* instruction) {
  observe({reinterpret_cast<uintptr_t>(address), bytes, Action::atomic, reinterpret_cast<uintptr_t>(instruction)});
}

void fence() { current_launch->memory().fence(); }

int lane() { return running->number % warp_size; }

int sync_block(int line, bool vote) {
  running->line = line;
  return static_cast<int>(wait(State::at_barrier, 0, vote ? 1 : 0));
}

void sync_warp(unsigned mask) { wait(State::at_syncwarp, mask, 0); }

uint64_t shuffle(unsigned mask, uint64_t bits, int source) {
  running->source = source;
  return wait(State::at_shuffle, mask, bits);
}

unsigned ballot(unsigned mask, bool vote) { return static_cast<unsigned>(wait(State::at_ballot, mask, vote ? 1 : 0)); }

}  // namespace simulator
