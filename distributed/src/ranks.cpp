#include "ranks.h"

#include <algorithm>
#include <limits>

#include "kiln/kernel/require.h"

namespace kiln::detail {
namespace {

/// What went wrong at a meeting, in the same words on all ranks that came; empty if nothing did.
std::string find_fault(const std::vector<std::optional<mpi::Note>>& notes, const std::string& doing, double seconds) {
  const auto absent = std::ranges::find_if(notes, [](const auto& note) { return !note.has_value(); });
  if (absent != notes.end()) {
    return concat("rank ", absent - notes.begin(), " did not come within ", seconds, " s, while the others were ",
                  doing, ". If it is only slow, raise timeout_seconds");
  }
  const auto other = std::ranges::find_if(notes, [&](const auto& note) { return note != notes[0]; });
  if (other == notes.end()) return {};
  return concat("the ranks are out of step: rank 0 is ", notes[0]->data(), ", but rank ", other - notes.begin(), " is ",
                (*other)->data());
}

}  // namespace

void Ranks::meet(const std::string& doing, double seconds) {
  require(is_whole(), why_over_);
  require(std::this_thread::get_id() == thread_, "a Job can be used only on the thread that made it");
  if (size() == 1) return;
  mpi::Note note{};
  doing.copy(note.data(), note.size() - 1);
  why_over_ = "MPI has failed";
  why_over_ = find_fault(mpi::exchange(note, seconds), doing, seconds);
  require(is_whole(), why_over_);
}

std::vector<std::string> Ranks::gather(const std::string& doing, const std::string& text) {
  std::vector<int64_t> lengths(size());
  lengths[rank()] = std::ssize(text);
  sum(doing, lengths.data(), size(), DType::i64);
  std::vector<std::string> texts(size(), text);
  for (int from = 0; from < size() && size() > 1; ++from) {
    texts[from].resize(lengths[from]);
    mpi::broadcast(texts[from].data(), texts[from].size(), from);
  }
  return texts;
}

void Ranks::broadcast(const std::string& doing, std::span<std::byte> bytes) {
  meet(concat(doing, " (", bytes.size(), " bytes)"));
  if (size() > 1) mpi::broadcast(bytes.data(), bytes.size(), 0);
}

void Ranks::sum(const std::string& doing, void* data, int64_t count, DType dtype) {
  meet(doing);
  if (size() > 1) mpi::sum(data, count, dtype);
}

void Ranks::end() {
  meet("ending the job", std::numeric_limits<double>::infinity());
  abandon();
  mpi::finish();
}

}  // namespace kiln::detail
