// A program's launches, and the table of their counts that is printed when it ends.
#include <algorithm>
#include <cstdio>
#include <iostream>
#include <list>
#include <memory>
#include <string_view>
#include <utility>

#include "simulator/program/program.h"
#include "simulator/text.h"

namespace simulator {
namespace {

/// All the launches of one kernel.
struct Tally {
  std::string signature, label;
  Counts counts = {};
};

struct Held {
  Job job = {};
  std::shared_ptr<const void> arguments;
  Tally* tally = nullptr;
};

/// The kernel's name, and for a template the arguments with which the compiler ends its signature.
std::string label_of(const char* name, std::string_view signature) {
  if (!signature.ends_with(']')) return name;
  signature.remove_prefix(signature.rfind(" [") + 2);
  if (signature.starts_with("with ")) signature.remove_prefix(5);
  return concat(name, " [", signature);
}

void require_none_held() {
  if (const Held& held = the<Held>(); held.tally != nullptr)
    fail("", concat("the kernel ", held.job.name, " was called without <<<blocks, threads>>>"));
}

void print_tallies() {
  require_none_held();
  cudaDeviceSynchronize();
  std::vector<Row> rows = {heading_of_counts("kernel")};
  for (const Tally& tally : the<std::list<Tally>>()) rows.push_back(row_of_counts(tally.label, tally.counts));
  std::cout.flush();
  std::fflush(stdout);
  std::cerr << "\nThe simulator counted:\n";
  print_rows(std::cerr, rows);
}

}  // namespace

void hold_job(const Job& job, const char* signature, void (*destroy)(const void* arguments)) {
  require_none_held();
  auto& tallies = the<std::list<Tally>>();
  if (tallies.empty()) std::atexit(print_tallies);
  auto tally = std::ranges::find(tallies, signature, &Tally::signature);
  if (tally == tallies.end()) tally = tallies.insert(tally, {signature, label_of(job.name, signature)});
  the<Held>() = {job, {job.arguments, destroy}, &*tally};
}

void launch_held(dim3 blocks, dim3 threads, size_t shared_bytes, cudaStream_t stream, Site site) {
  if (the<Held>().tally == nullptr) return;  // as after the first branch of `c ? a<<<...>>>() : b<<<...>>>()`
  enqueue(stream, [held = std::exchange(the<Held>(), {}), grid = Grid{blocks, threads, shared_bytes}, site] {
    configure({.buffers = live_buffers(), .counts = &held.tally->counts, .locate = locate_stray});
    try {
      run_grid(held.job, grid);
    } catch (const Fault& fault) {
      const std::string line = line_of(fault.instruction);
      fail(line.empty() ? text_of(site) : line, fault.what());
    }
  });
}

}  // namespace simulator
