// distributed_tests [DEVICE TRANSPORT]. Every rank runs every test, so a test must not end early on one of them.
#include <gtest/gtest.h>

#include <string>

#include "test_job.h"

namespace {
const kiln::distributed::Job* the_job = nullptr;
}

const kiln::distributed::Job& kiln::test::job() { return *the_job; }

int main(int argc, char** argv) {
  ::testing::InitGoogleTest(&argc, argv);
  const std::string device = argc > 1 ? argv[1] : "cpu", transport = argc > 2 ? argv[2] : "automatic";
  const kiln::distributed::Job job(kiln::test::job_options(device, transport, 120));
  the_job = &job;
  kiln::set_allow_tf32(false);
  return RUN_ALL_TESTS();
}
