// faulty_job DEVICE TRANSPORT FAULT: trains with a compiled step, while rank 1 commits the fault.
#include <kiln/kiln.h>
#include <unistd.h>

#include <csignal>
#include <iostream>

#include "test_job.h"

using namespace kiln;

namespace {

void run(const std::string& device, const std::string& transport, const std::string& fault) {
  // Setting NCCL up takes seconds, and counts as waiting.
  const double timeout = fault != "hangs" ? 300 : transport == "nccl" ? 15 : 3;
  const distributed::Job job(test::job_options(device, transport, timeout));
  const auto commits = [&](const char* name) { return job.rank() == 1 && fault == name; };

  nn::Linear model(4, commits("has_another_model") ? 3 : 2);
  model.to(job.device());
  distributed::DataParallel parallel(job, model);
  nn::Linear twin(4, 2);
  twin.to(job.device());
  distributed::DataParallel parallel_twin(job, twin);
  auto step = compile([&](const Tensor& x) { parallel.backward(mean(model(x))); });
  auto twin_step = compile([&](const Tensor& x) { parallel_twin.backward(mean(twin(x))); });
  const Tensor data = ones({commits("has_other_data") ? 44 : 40, 4}, {.device = job.device()});
  int steps = 0;
  for (const auto& [x] : parallel.shards(io::batches(data, {.size = 4}))) {
    if (++steps == 5) {
      if (commits("is_killed")) raise(SIGKILL);
      if (commits("throws")) throw Error("a fault of rank 1's own");
      if (commits("hangs")) pause();
      if (commits("ends_early")) return;
      if (commits("sums_more")) job.sum(x);
    }
    steps == 1 || (steps == 5 && commits("takes_another_step")) ? twin_step(x) : step(x);
    synchronize();
  }
  std::cout << "finished\n";
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) return 2;
  try {
    run(argv[1], argv[2], argv[3]);
    return 0;
  } catch (const Error& error) {
    std::cerr << "error: " + std::string(error.what()) + '\n';
    return 1;
  }
}
