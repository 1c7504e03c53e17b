#include "report.h"

#include <algorithm>
#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>
#include <span>

#include "step_report.h"
#include "table.h"

namespace bench {
namespace {

std::string microseconds(double us) { return fixed(us, us < 10 ? 2 : us < 1000 ? 1 : 0); }
std::string percent(double share) { return fixed(100 * share, 0) + '%'; }

template <class T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

std::optional<double> speedup(const Result& result) {
  const std::optional<double> peer_us = result.peer_us();
  return result.is_timed() && peer_us ? std::optional(*peer_us / result.time.median) : std::nullopt;
}

std::string kernel_names(const Result& result) {
  if (result.kernels.size() > 4) return std::to_string(result.kernels.size()) + " kernels";
  std::string names;
  for (const KernelLog::Entry& entry : result.kernels) append(names, "+", entry.kernel);
  return names;
}

bool ran(const Result& result, const std::string& kernel) {
  return std::ranges::any_of(result.kernels, [&](const KernelLog::Entry& entry) { return entry.kernel == kernel; });
}

}  // namespace

std::string device_name(Device device) {
  return device.hardware_name() + (device.is_cpu() ? ", " + std::to_string(num_threads()) + " threads" : "");
}

Report::Report(const Suite& suite, Device device, double operations_per_us, std::vector<Result> results)
    : suite_(suite), device_(device), operations_per_us_(operations_per_us), results_(std::move(results)) {
  // The faster of the two sides, so that a slow kernel in kiln cannot flatter its others.
  const Result& streaming = results_.front();
  bytes_per_us_ = streaming.bytes / std::min(streaming.time.median, streaming.peer_us().value_or(INFINITY));
}

double Report::floor_us(const Result& result) const {
  return std::max(result.bytes / bytes_per_us_, result.operations / operations_per_us_);
}

Report::Verdict Report::judge(const Result& result) const {
  const Json bar = result.source.fields().value(device_.is_cuda() ? "bar" : "cpu_bar", Json::object());
  if (!result.is_timed() || bar.empty() || (bar.contains("if_kernel") && !ran(result, bar["if_kernel"]))) return {};
  std::string words;
  bool is_missed = false, is_unknown = false;
  const auto ask = [&](const std::string& demand, std::optional<double> value, double least) {
    append(words, ", ", demand);
    is_missed = is_missed || (value && *value < least);
    is_unknown = is_unknown || !value;
  };
  if (bar.contains("speedup")) ask(bar["speedup"].dump() + 'x', speedup(result), bar["speedup"]);
  if (bar.contains("floor_share")) {
    ask(percent(bar["floor_share"]), floor_us(result) / result.time.median, bar["floor_share"]);
  }
  if (bar.contains("launches")) {
    const double most = bar["launches"];
    ask(bar["launches"].dump() + " launch", result.launches ? std::optional(most - *result.launches) : std::nullopt, 0);
  }
  if (bar.contains("within")) {
    std::optional<double> ratio;
    for (const Result& other : results_) {
      if (other.is_timed() && bar.at("of") == other.source.name()) ratio = other.time.median / result.time.median;
    }
    ask("flat within " + percent(bar["within"].get<double>() - 1), ratio, 1 / bar["within"].get<double>());
  }
  return {is_missed || !is_unknown ? std::optional(!is_missed) : std::nullopt, words};
}

std::vector<std::string> Report::cells(const Result& result) const {
  if (!result.is_timed()) return {result.source.name(), "FAILED: " + result.error};
  const auto [is_met, bar] = judge(result);
  const std::optional<double> peer_us = result.peer_us(), ratio = speedup(result);
  std::string kernels = kernel_names(result);
  for (const auto& [kernel, us] : result.kernel_us) append(kernels, "  ", kernel + '=' + microseconds(us));
  const std::string verdict = !is_met ? "? " : *is_met ? "ok " : "MISS ";
  return {result.source.name(),
          microseconds(result.time.median),
          percent(result.time.spread),
          peer_us ? microseconds(*peer_us) : "-",
          ratio ? fixed(*ratio, 2) + 'x' : "-",
          microseconds(floor_us(result)),
          percent(floor_us(result) / result.time.median),
          bar.empty() ? "" : verdict + bar,
          kernels};
}

void Report::print_means(std::ostream& out) const {
  for (const auto& [mean, bar] : suite_.mean_bars) {
    const auto belongs = [&name = mean](const Case& one) { return one.text("mean") == name; };
    double log_sum = 0;
    int count = 0;
    for (const Result& result : results_) {
      const std::optional<double> ratio = speedup(result);
      if (!ratio || !belongs(result.source)) continue;
      log_sum += std::log(*ratio);
      ++count;
    }
    if (count == 0) continue;
    const double value = std::exp(log_sum / count);
    out << mean << ", geometric mean of " << count << ": " << fixed(value, 2) << 'x';
    if (device_.is_cuda() && count == std::ranges::count_if(suite_.cases, belongs)) {
      out << (value >= bar ? "  ok " : "  MISS ") << bar << 'x';
    }
    out << '\n';
  }
}

void Report::print(std::ostream& out) const {
  out << device_name(device_) << ": streaming " << fixed(bytes_per_us_ / 1e3, 1) << " GB/s, f32 FMA peak "
      << fixed(operations_per_us_ / 1e3, 0) << " GFLOP/s\n";
  Table rows{{"case", "us", "spread", "peer", "ratio", "floor", "share", "bar", "kernel"}};
  int met = 0, judged = 0, failed = 0;
  for (const Result& result : results_) {
    rows.push_back(cells(result));
    const std::optional<bool> is_met = judge(result).is_met;
    met += is_met.value_or(false) ? 1 : 0;
    judged += is_met ? 1 : 0;
    failed += result.is_timed() ? 0 : 1;
  }
  print_table(out, rows, 6);
  print_means(out);
  if (judged > 0) out << met << " of " << judged << " cases meet their bars\n";
  if (failed > 0) out << failed << " of " << results_.size() << " cases FAILED\n";
  print_steps(out, results_, device_);
}

void Report::print_kernels(std::ostream& out) const {
  for (const Result& result : std::span(results_).subspan(1)) {
    std::string list;
    for (const KernelLog::Entry& entry : result.kernels) append(list, ", ", entry.op + ':' + entry.kernel);
    out << '\n' << result.source.name() << ": " << list << '\n';
  }
}

Json Report::json_line(const Result& result) const {
  Json line = {{"case", result.source.name()},
               {"us", result.is_timed() ? Json(result.time.median) : Json()},
               {"peer_us", or_null(result.peer_us())},
               {"floor_us", floor_us(result)},
               {"device", device_name(device_)}};
  if (!result.peer.modes_us.empty()) line["peer_modes_us"] = result.peer.modes_us;
  if (!result.is_timed()) {
    line["error"] = result.error;
    return line;
  }
  const Verdict verdict = judge(result);
  line.update({{"spread", result.time.spread},
               {"kernel", kernel_names(result)},
               {"launches", or_null(result.launches)},
               {"bar", verdict.bar},
               {"bar_met", or_null(verdict.is_met)}});
  if (!result.kernel_us.empty()) line["kernel_us"] = result.kernel_us;
  line.update(step_json(result, device_));
  return line;
}

void Report::save(const std::string& path) const {
  std::ofstream file(path);
  for (const Result& result : results_) file << json_line(result).dump() << '\n';
  if (!file.flush()) throw Error("cannot write " + path);
}

}  // namespace bench
