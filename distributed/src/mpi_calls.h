#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "kiln/dtype.h"

/// All that kiln asks of MPI. Only `start` is called in a job of one rank.
namespace kiln::detail::mpi {

struct Place {
  int rank = 0;
  int size = 1;
  int rank_on_machine = 0;
  int core_sharers = 1;  // the ranks that may run on this one's cores, itself included
};

/// A short text, ended by a zero.
using Note = std::array<char, 192>;

/// The number of ranks that a launcher says it started: 0 without a launcher, and -1 if it does not say.
int launched_ranks();

/// Starts MPI if a launcher started the process, and the program has not.
Place start();
/// Ends what `start` began.
void finish();

/// Gives `note` to every rank, and returns theirs. Those that have not come after `seconds` are left empty, and MPI is
/// then of no more use.
std::vector<std::optional<Note>> exchange(const Note& note, double seconds);

// These wait without a limit, so an `exchange` goes first.

void broadcast(void* data, size_t bytes, int from);
/// Sums f32, f64 or i64 in place.
void sum(void* data, int64_t count, DType dtype);

}  // namespace kiln::detail::mpi
