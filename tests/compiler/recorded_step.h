#pragma once

#include "compiler/src/plan.h"
#include "compiler/src/recorder.h"

namespace kiln::test {

/// A step as a program that no pass has seen, for a test to rewrite and then to run once.
struct RecordedStep {
  explicit RecordedStep(const std::function<TensorList()>& step)
      : results(recorder.record(step)),
        program(detail::make_program(recorder.recording(), detail::Variables::none(recorder.recording().binding))) {}

  /// Gives the results their values, and returns the plan's explanation.
  std::string run() {
    detail::Arena arena;
    detail::KeptCopies copies;
    detail::Plan plan(std::move(program), {}, arena, copies);
    plan.prepare(recorder.recording().binding);
    plan.replay(recorder.recording().binding);
    return plan.explain({});
  }

  detail::Recorder recorder{nullptr, {}};
  TensorList results;
  detail::Program program;
};

}  // namespace kiln::test
