#include <algorithm>
#include <cstdlib>
#include <exception>
#include <iostream>
#include <set>

#include "job_state.h"
#include "kiln/detail/trace.h"
#include "kiln/kernel/require.h"
#include "kiln/ops/factory.h"
#include "nccl_calls.h"
#include "sum_over_ranks.h"

namespace kiln {
namespace {

using detail::JobState;
using distributed::Transport;

JobState* state = nullptr;

Device choose_device(const std::string& name, int rank_on_machine) {
  const Device device = Device::parse(name);
  const bool is_any_gpu = device.is_cuda() && name.find(':') == std::string::npos;
  return is_any_gpu ? Device::cuda(rank_on_machine % cuda_device_count()) : device;
}

/// The same answer on all ranks.
bool wants_nccl(detail::Ranks& ranks, Device device, Transport transport) {
  if (ranks.size() == 1 && transport != Transport::nccl) return false;
  constexpr const char* names[] = {"automatic", "mpi", "nccl"};
  const std::vector<std::string> gpus =
      ranks.gather(detail::concat("starting with the transport ", names[static_cast<int>(transport)]),
                   detail::nccl::identity_of(device));
  const auto without = std::ranges::find_if(gpus, &std::string::empty);
  if (transport == Transport::nccl) {
    require_in("Job", without == gpus.end(), "the transport is nccl, but rank ", without - gpus.begin(),
               " has no GPU, or its kiln was built without NCCL");
    return true;
  }
  return transport == Transport::automatic && without == gpus.end() &&
         std::set(gpus.begin(), gpus.end()).size() == gpus.size();
}

}  // namespace

JobState::JobState(const distributed::JobOptions& options)
    : ranks(options.timeout_seconds),
      device(choose_device(options.device, ranks.place().rank_on_machine)),
      mpi_turn(zeros({}, {DType::i64})) {
  if (ranks.place().core_sharers > 1 && std::getenv("OMP_NUM_THREADS") == nullptr)  // NOLINT(concurrency-mt-unsafe)
    set_num_threads(std::max(1, num_threads() / ranks.place().core_sharers));
  if (!wants_nccl(ranks, device, options.transport)) return;
  nccl::start(ranks, device);
  nccl_turn = zeros({}, {DType::i64, device});
  nccl_stream = Stream::create(device);
}

JobState& JobState::get() {
  require(state != nullptr, "there is no Job");
  return *state;
}

namespace distributed {

Job::Job(const JobOptions& options) : exceptions_at_start_(std::uncaught_exceptions()) {
  detail::forbid_in_trace("Job");
  require_in("Job", options.timeout_seconds > 0, "timeout_seconds must be positive but is ", options.timeout_seconds);
  require_in("Job", state == nullptr, "this process has made a Job already, and MPI cannot start twice");
  state = new JobState(options);
}

Job::~Job() {
  detail::Ranks& ranks = state->ranks;
  try {
    if (ranks.is_whole() && std::uncaught_exceptions() == exceptions_at_start_) {
      detail::nccl::finish();
      ranks.end();
    }
  } catch (const std::exception& error) {
    // The others may be stopped before they can say it.
    std::cerr << detail::concat("kiln: on rank ", ranks.rank(), ": ", error.what(), '\n');
  }
  ranks.abandon();
}

int Job::rank() const { return state->ranks.rank(); }

int Job::size() const { return state->ranks.size(); }

Device Job::device() const { return state->device; }

Transport Job::transport() const { return state->uses_nccl_for(state->device) ? Transport::nccl : Transport::mpi; }

Tensor Job::sum(const Tensor& tensor) const {
  require_in("Job::sum", tensor.defined(), "the tensor is undefined");
  const Tensor summand = is_floating(tensor.dtype()) ? tensor.detach() : tensor.to(DType::i64);
  return state->communicates() ? detail::sum_over_ranks({summand})[0] : summand.clone();
}

bool Job::any(bool value) const {
  detail::forbid_in_trace("Job::any");
  int64_t count = value ? 1 : 0;
  state->ranks.sum("calling Job::any", &count, 1, DType::i64);
  return count > 0;
}

void Job::on_root(const std::function<void()>& action) const {
  detail::forbid_in_trace("Job::on_root");
  std::exception_ptr thrown;
  std::string failure;
  try {
    if (is_root()) action();
  } catch (const std::exception& error) {
    thrown = std::current_exception();
    failure = detail::concat("on rank 0: ", error.what());
  }
  failure = state->ranks.gather("calling Job::on_root", failure)[0];
  if (thrown) std::rethrow_exception(thrown);
  require(failure.empty(), failure);
}

}  // namespace distributed
}  // namespace kiln
