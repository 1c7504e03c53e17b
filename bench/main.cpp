// Checks and times kiln's headline kernels and training steps, beside PyTorch and the machine's ceilings.
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <filesystem>
#include <fstream>
#include <iostream>

#include "common/arguments.h"
#include "common/program.h"
#include "measure.h"
#include "peer.h"
#include "report.h"

namespace bench {
namespace {

namespace fs = std::filesystem;

struct Settings {
  std::string suite, filter, cases, json, peer_from, first_call_of;
  std::string device = "best";
  std::string python = "python3";
  std::vector<std::string> peer_modes;
  int threads = num_threads();
  bool no_peer = false, each_kernel = false, kernels = false, explain = false, first_call = false, list = false;
};

/// Gives nothing after --help.
std::optional<Settings> parse_arguments(int argc, char** argv) {
  Settings settings;
  CLI::App app("Checks and times kiln, beside PyTorch and the machine's ceilings.", "bench");
  app.add_option("suite", settings.suite, "What to time")->required()->check(CLI::IsMember({"kernels", "train"}));
  app.add_option("filter,--filter", settings.filter, "Only cases whose names hold this text or regular expression");
  app.add_option("--device", settings.device, "best, cpu, cuda or cuda:N")->capture_default_str();
  app.add_option("--threads", settings.threads, "CPU threads, for kiln and PyTorch alike")->capture_default_str();
  app.add_option("--json", settings.json, "Write one line for each case")->type_name("FILE");
  app.add_option("--cases", settings.cases, "Use this instead of bench/cases.json")->type_name("FILE");
  app.add_flag("--list", settings.list, "Print the cases' names, and time nothing");
  app.add_flag("--kernels", settings.kernels, "Also list the kernels of each call or step");
  app.add_flag("--explain", settings.explain, "Also print each compiled step's plan, with the time of each call");
  app.add_flag("--first-call", settings.first_call, "Also time each compiled step's first call, in fresh processes");
  app.add_option("--first-call-of", settings.first_call_of)->group("");  // what those processes are told
  app.add_flag("--each-kernel", settings.each_kernel, "Also time each kernel that accepts a convolution or a product");
  app.add_flag("--no-peer", settings.no_peer, "Do not run PyTorch");
  app.add_option("--peer-from", settings.peer_from,
                 "Reuse the PyTorch times that an earlier --json took on this device")
      ->type_name("FILE");
  app.add_option("--peer-modes", settings.peer_modes,
                 "How PyTorch trains on a GPU, with commas, where a case leaves it open; the fastest counts")
      ->delimiter(',')
      ->check(CLI::IsMember({"eager", "graph", "compiled", "autotuned"}));
  app.add_option("--python", settings.python, "The interpreter that has PyTorch")->capture_default_str();
  if (!example::parse_or_help(app, argc, argv)) return {};
  return settings;
}

/// Looks above the program and the working folder, so that a tree and its build can move to another machine.
fs::path find_bench_folder() {
  for (const fs::path& start : {fs::read_symlink("/proc/self/exe").parent_path(), fs::current_path()}) {
    for (fs::path folder = start; folder.has_relative_path(); folder = folder.parent_path()) {
      if (fs::exists(folder / "bench/cases.json")) return folder / "bench";
    }
  }
  throw Error("cannot find bench/cases.json: run this inside kiln's source tree");
}

void show_progress(const std::string& text) {
  if (isatty(STDERR_FILENO) != 0) std::cerr << "\r\033[K" << text << std::flush;
}

Result measure(const Case& source, Device device, const Timing& timing, const Settings& settings) {
  show_progress(source.name());
  Result result{source};
  try {
    if (source.text("workload").empty()) {
      measure_kernel(result, device, timing, settings.each_kernel);
    } else {
      measure_training(result, device, timing, settings.explain);
    }
    if (settings.first_call && result.step) {
      measure_first_calls(
          result, {fs::read_symlink("/proc/self/exe"), "train", "--cases", settings.cases, "--device",
                   to_string(device), "--threads", std::to_string(num_threads()), "--first-call-of", source.name()});
    }
  } catch (const std::exception& error) {
    result.error = error.what();
  }
  empty_cache();  // the next case has other sizes, and the peer needs the memory
  show_progress("");
  return result;
}

/// Tells whether every check passed.
bool run(Settings settings) {
  set_num_threads(settings.threads);
  const Device device = Device::parse(settings.device);
  const fs::path folder = find_bench_folder();
  if (settings.cases.empty()) settings.cases = folder / "cases.json";
  const Suite suite = read_suite(settings.cases, settings.suite, device);
  if (!settings.first_call_of.empty()) {
    const auto found = std::ranges::find(suite.cases, settings.first_call_of, &Case::name);
    if (found == suite.cases.end()) throw Error("there is no case \"" + settings.first_call_of + '"');
    std::cout << first_call_seconds(*found, device) << '\n';
    return true;
  }
  const std::vector<Case> cases = select_cases(suite.cases, settings.filter, device);
  if (settings.list) {
    for (const Case& one : cases) std::cout << one.name() << '\n';
    return true;
  }
  PeerResults known =
      settings.peer_from.empty() ? PeerResults{} : read_peer_results(settings.peer_from, device_name(device));
  if (!settings.json.empty() && !std::ofstream(settings.json, std::ios::app)) {
    throw Error("cannot write " + settings.json);
  }

  const StreamScope scope(Stream::create(device));  // the default stream cannot be captured
  const double peak = peak_flops(device) / 1e6;     // in a microsecond
  std::vector<Result> results{measure(suite.streaming, device, suite.timing, {})};
  if (!results[0].is_timed()) throw Error("cannot measure the memory's bandwidth: " + results[0].error);
  for (const Case& one : cases) results.push_back(measure(one, device, suite.timing, settings));
  for (Result& result : results) result.peer = known[result.source.name()];

  if (!settings.no_peer) {
    if (!settings.json.empty()) Report(suite, device, peak, results).save(settings.json);  // in case of an interrupt
    run_peer({settings.python, folder / "peer/main.py", device, suite.timing.replays, settings.peer_modes}, results);
  }
  const Report report(suite, device, peak, results);
  report.print(std::cout);
  if (settings.kernels) report.print_kernels(std::cout);
  for (const Result& result : results) {
    if (!result.plan.empty()) std::cout << '\n' << result.source.name() << ": " << result.plan;
  }
  if (!settings.json.empty()) report.save(settings.json);
  return std::ranges::all_of(results, &Result::is_timed);
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  return example::exit_status([&] {
    const std::optional<bench::Settings> settings = bench::parse_arguments(argc, argv);
    return !settings || bench::run(*settings) ? 0 : 1;
  });
}
