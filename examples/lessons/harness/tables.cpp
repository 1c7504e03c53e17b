#include "harness/tables.h"

#include <algorithm>
#include <chrono>
#include <iomanip>
#include <iostream>
#include <sstream>
#include <thread>

#include "harness/checks.h"
#include "harness/registry.h"
#include "kiln/ceilings.h"
#include "kiln/kernel/require.h"
#include "kiln/kernel_choice.h"
#include "kiln/random.h"
#include "simulator/text.h"

namespace lesson {
namespace {

using namespace kiln;
using simulator::fixed;
using simulator::Row;

std::string brief(double difference) {
  std::ostringstream text;
  text << std::scientific << std::setprecision(0) << difference;
  return difference == 0 ? "0" : text.str();
}

/// The median time of a call, among calls queued back to back so that the GPU never waits for the host.
double seconds_per_call(const Op& op, const Sample& sample) {
  const auto time = [&](int calls) {
    synchronize();
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < calls; ++i) op.call(sample.inputs, sample.attrs);
    synchronize();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / calls;
  };
  time(1);
  std::this_thread::sleep_for(std::chrono::milliseconds(300));  // the row before may have lowered the GPU's clock
  const int calls = static_cast<int>(std::clamp(0.01 / time(1), 1.0, 200.0));
  std::vector<double> seconds(5);
  for (double& each : seconds) each = time(calls);
  std::ranges::sort(seconds);
  return seconds[2];
}

/// Makes the rows of one table.
class Measurer {
 public:
  Measurer(const Lesson& lesson, const Table& table)
      : lesson_(lesson),
        table_(table),
        op_(find_op(table.op)),
        sample_(on_device(build().is_simulated ? table.simulated() : table.timed())),
        cost_(op_.cost(sample_.inputs, sample_.attrs)) {
    const KernelLog log;
    wanted_ = op_.call(sample_.inputs, sample_.attrs).at(0);
    const auto is_chosen = [&](const Step& step) { return log.count(table.op, step.name) > 0; };
    has_shipped_kernel_ = table.is_built_in && std::ranges::none_of(all_steps(), is_chosen);
  }

  /// Empty if the step is not for this table. It throws if the step is wrong.
  Row step_row(const Step& step) {
    if (step.run == nullptr) return is_for(step) ? Row{step.name, std::string("skipped: needs ") + step.needs} : Row();
    counts_ = {};
    simulation() = {&counts_, 0};
    const std::optional<Tensor> result = run_step(step, sample_);
    simulation() = {};
    if (!result) return {};
    const double off_by = difference(*result, wanted_);
    require_close(step, off_by);
    if (!build().is_simulated) {
      const ForceKernel force(step.op, step.name);
      return timed_row(step.name, false);
    }
    const std::string lack = build().is_exercise && lesson_.goal ? lesson_.goal(counts_) : "";
    require(lack.empty(), "the values are right, but ", lack);
    if (!step.repeatable) note_order(step, *result);
    Row row = simulator::row_of_counts(step.name, counts_);
    const auto scratch = static_cast<double>(counts_.scratch_bytes);
    row.insert(row.end(), {table_.shows_scratch ? fixed(scratch / 1024, 0) : "-", brief(off_by)});
    return row;
  }

  bool is_for(const Step& step) const { return wanted_.dtype() == step.dtype; }

  void print(std::vector<Row> rows) const {
    std::cout << '\n' << table_.op << " of ";
    for (const Tensor& input : sample_.inputs) {
      if (input.defined()) std::cout << input.dtype() << ' ' << input.shape() << ", ";
    }
    std::cout << "giving " << wanted_.dtype() << ' ' << wanted_.shape() << "\nthe floor: ";
    if (build().is_simulated) {
      std::cout << fixed(cost_.bytes / 1024, 0) << " KiB\n";
      rows.insert(rows.begin(), simulator::heading_of_counts("step"));
      rows[0].insert(rows[0].end(), {"scratch KiB", "off by"});
    } else {
      std::cout << fixed(1e6 * floor_seconds(), 1) << " us, set by "
                << (floor_seconds() > cost_.bytes / memory_bandwidth(device()) ? "f32 arithmetic\n" : "memory\n");
      rows.insert(rows.begin(), {"step", "time (us)", "of floor", "GB/s", "GFLOP/s", "off by"});
    }
    for (const Rival& rival : table_.rivals) rows.push_back(rival_row(rival));
    if (has_shipped_kernel_) rows.push_back(rival_row({"kiln's kernel", "", table_.tf32}));
    simulator::print_rows(std::cout, rows);
    std::cout << notes_ << std::flush;
  }

 private:
  double floor_seconds() const {
    return std::max(cost_.bytes / memory_bandwidth(device()), cost_.operations / peak_flops(device()));
  }

  Row timed_row(const std::string& name, bool tf32) const {
    set_allow_tf32(tf32);
    const double off_by = difference(op_.call(sample_.inputs, sample_.attrs).at(0), wanted_);
    const double seconds = seconds_per_call(op_, sample_);
    set_allow_tf32(false);
    return {name,
            fixed(1e6 * seconds, 1),
            fixed(100 * floor_seconds() / seconds, 1) + '%',
            fixed(cost_.bytes / seconds / 1e9, 0),
            fixed(cost_.operations / seconds / 1e9, 0),
            brief(off_by)};
  }

  Row rival_row(const Rival& rival) const {
    if (build().is_simulated) return {rival.label, "skipped: needs a GPU"};
    if (rival.kernel.empty()) return timed_row(rival.label, rival.tf32);
    try {
      const ForceKernel force(table_.op, rival.kernel);
      return timed_row(rival.label, rival.tf32);
    } catch (const Error& error) {  // as in a build without that library
      set_allow_tf32(false);
      return {rival.label, std::string("skipped: ") + error.what()};
    }
  }

  void note_order(const Step& step, const Tensor& in_order) {
    std::ostringstream note;
    note << "  \"" << step.name << "\", with its blocks in four orders:" << std::setprecision(9);
    for (unsigned order = 0; order < 4; ++order) {
      simulation().block_order = order;
      const Tensor result = order == 0 ? in_order : run_step(step, sample_).value();
      note << ' ' << result.flatten()[0].to(DType::f64).item<double>();
    }
    simulation() = {};
    notes_ += note.str() + '\n';
  }

  const Lesson& lesson_;
  const Table& table_;
  const Op& op_;
  Sample sample_;
  Cost cost_;
  Tensor wanted_;
  bool has_shipped_kernel_ = true;
  simulator::Counts counts_;
  std::string notes_;
};

std::vector<const Step*> print_verdicts(const Table& table, const Failures& failures) {
  std::vector<const Step*> shown;
  for (const Step& step : all_steps()) {
    if (step.op != table.op) continue;
    const char* verdict = failures.contains(&step) ? "fails " : step.is_broken ? "caught" : "passes";
    std::cout << "  " << verdict << "  " << step.name << '\n';
    shown.push_back(&step);
  }
  return shown;
}

}  // namespace

std::vector<const Step*> print_table(const Lesson& lesson, const Table& table, Failures& failures) {
  if (std::ranges::count(all_steps(), table.op, &Step::op) == 0) return {};
  if (!table.simulated) return print_verdicts(table, failures);
  manual_seed(0);
  Measurer measurer(lesson, table);
  std::vector<const Step*> shown;
  std::vector<Row> rows;
  for (const Step& step : all_steps()) {
    if (step.op != table.op) continue;
    Row row;
    try {
      if (!failures.contains(&step)) row = measurer.step_row(step);
    } catch (const Error& error) {
      const std::string fault = take_fault();
      failures[&step] = fault.empty() ? error.what() : fault;
      simulation() = {};
    }
    if (failures.contains(&step) && measurer.is_for(step)) row = {step.name, "FAILED: see below"};
    if (row.empty()) continue;
    rows.push_back(std::move(row));
    shown.push_back(&step);
  }
  if (!rows.empty()) measurer.print(std::move(rows));
  return shown;
}

void run_once(const Lesson& lesson, const std::vector<std::string>& names) {
  for (const Table& table : lesson.tables) {
    if (!table.simulated) continue;
    manual_seed(0);
    const Sample sample = on_device(table.simulated());
    for (const Step& step : all_steps()) {
      const bool is_wanted = names.empty() || std::ranges::count(names, step.name) > 0;
      if (step.op != table.op || step.run == nullptr || !is_wanted) continue;
      simulator::Counts counts;
      simulation() = {&counts, 0};
      if (run_step(step, sample) && build().is_simulated) {
        std::cout << step.op << '\t' << step.name;
        for (const int64_t count :
             {counts.launches, counts.loads.requests, counts.loads.sectors, counts.stores.requests,
              counts.stores.sectors, counts.shared_loads.conflicts, counts.shared_stores.conflicts})
          std::cout << '\t' << count;
        std::cout << '\n';
      }
      simulation() = {};
    }
  }
  synchronize();
}

}  // namespace lesson
