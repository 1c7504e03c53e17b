#include <mpi.h>
#include <sched.h>

#include <algorithm>
#include <chrono>
#include <string_view>
#include <thread>

#include "kiln/kernel/require.h"
#include "mpi_calls.h"

namespace kiln::detail::mpi {
namespace {

constexpr int64_t most_at_once = int64_t{1} << 27;  // MPI counts in int, and some versions count bytes so too

MPI_Comm ranks;  // kiln's own, so that its messages never meet the program's
bool was_started_here = false;

void check(int status, const char* doing) {
  if (status == MPI_SUCCESS) return;
  char text[MPI_MAX_ERROR_STRING];
  int length = 0;
  MPI_Error_string(status, text, &length);
  fail("MPI failed while ", doing, ": ", std::string_view(text, length));
}

void find_neighbours(Place& place) {
  MPI_Comm machine;
  int neighbours = 0;
  check(MPI_Comm_split_type(ranks, MPI_COMM_TYPE_SHARED, place.rank, MPI_INFO_NULL, &machine), "grouping the ranks");
  check(MPI_Comm_rank(machine, &place.rank_on_machine), "grouping the ranks");
  check(MPI_Comm_size(machine, &neighbours), "grouping the ranks");

  cpu_set_t mine;
  if (sched_getaffinity(0, sizeof mine, &mine) != 0) CPU_ZERO(&mine);
  std::vector<cpu_set_t> theirs(neighbours);
  check(MPI_Allgather(&mine, sizeof mine, MPI_BYTE, theirs.data(), sizeof mine, MPI_BYTE, machine), "comparing cores");
  const auto overlaps = [&](cpu_set_t cores) {
    CPU_AND(&cores, &cores, &mine);
    return CPU_COUNT(&cores) > 0;
  };
  place.core_sharers = std::max(1, static_cast<int>(std::ranges::count_if(theirs, overlaps)));
  check(MPI_Comm_free(&machine), "grouping the ranks");
}

bool is_done(MPI_Request& request) {
  int done = 0;
  check(MPI_Test(&request, &done, MPI_STATUS_IGNORE), "waiting for a rank");
  return done != 0;
}

}  // namespace

Place start() {
  int is_running = 0;
  check(MPI_Initialized(&is_running), "starting");
  if (is_running == 0) {
    if (launched_ranks() == 0) return {};
    int provided = 0;
    check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided), "starting");
    was_started_here = true;
  }
  Place place;
  check(MPI_Comm_dup(MPI_COMM_WORLD, &ranks), "starting");
  check(MPI_Comm_set_errhandler(ranks, MPI_ERRORS_RETURN), "starting");
  check(MPI_Comm_rank(ranks, &place.rank), "starting");
  check(MPI_Comm_size(ranks, &place.size), "starting");
  require(launched_ranks() <= 1 || place.size > 1, "the launcher started ", launched_ranks(),
          " ranks, but MPI sees one: use the mpirun of the MPI that kiln was built with");
  find_neighbours(place);
  return place;
}

void finish() {
  if (was_started_here) check(MPI_Finalize(), "ending");
}

// Messages in pairs, not a gather, so that an error can say who is missing.
std::vector<std::optional<Note>> exchange(const Note& note, double seconds) {
  // MPI may still use these after a timeout.
  static Note sent;
  static auto& received = *new std::vector<Note>;
  int size = 0;
  check(MPI_Comm_size(ranks, &size), "meeting the ranks");
  sent = note;
  received.resize(size);
  std::vector<MPI_Request> requests(2 * static_cast<size_t>(size));  // the receipts, then the sendings
  for (int rank = 0; rank < size; ++rank) {
    check(MPI_Irecv(&received[rank], sizeof note, MPI_BYTE, rank, 0, ranks, &requests[rank]), "meeting the ranks");
    check(MPI_Isend(&sent, sizeof note, MPI_BYTE, rank, 0, ranks, &requests[size + rank]), "meeting the ranks");
  }

  const auto start = std::chrono::steady_clock::now();
  while (!std::ranges::all_of(requests, is_done)) {
    const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - start;
    if (waited.count() > seconds) break;
    if (waited < std::chrono::milliseconds(2)) {
      std::this_thread::yield();
    } else {  // a long wait leaves the core to the rank that is still working
      std::this_thread::sleep_for(std::min<std::chrono::duration<double>>(waited / 100, std::chrono::milliseconds(5)));
    }
  }
  std::vector<std::optional<Note>> notes(size);
  for (int rank = 0; rank < size; ++rank) {
    if (is_done(requests[rank]) && is_done(requests[size + rank])) notes[rank] = received[rank];
  }
  return notes;
}

void broadcast(void* data, size_t bytes, int from) {
  for (size_t done = 0; done < bytes; done += most_at_once) {
    const auto count = static_cast<int>(std::min<size_t>(bytes - done, most_at_once));
    check(MPI_Bcast(static_cast<std::byte*>(data) + done, count, MPI_BYTE, from, ranks), "broadcasting");
  }
}

void sum(void* data, int64_t count, DType dtype) {
  MPI_Datatype type = dtype == DType::f32 ? MPI_FLOAT : dtype == DType::f64 ? MPI_DOUBLE : MPI_INT64_T;
  for (int64_t done = 0; done < count; done += most_at_once) {
    std::byte* const part = static_cast<std::byte*>(data) + done * size_of(dtype);
    const auto length = static_cast<int>(std::min(count - done, most_at_once));
    check(MPI_Allreduce(MPI_IN_PLACE, part, length, type, MPI_SUM, ranks), "summing");
  }
}

}  // namespace kiln::detail::mpi
