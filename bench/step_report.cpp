#include "step_report.h"

#include <nlohmann/json.hpp>
#include <ostream>

#include "table.h"

namespace bench {
namespace {

struct Figure {
  const char *key, *heading;
  int decimals;
  std::optional<double> value, limit = {};

  bool is_judged() const { return value && limit; }
  bool is_met() const { return value <= limit; }

  std::string cell() const {
    if (!value) return "-";
    return fixed(*value, decimals) + (!limit ? "" : (is_met() ? " ok " : " MISS ") + Json(*limit).dump());
  }
};

std::vector<Figure> figures_of(const Result& result, const StepFigures& step, Device device) {
  const std::optional<double> peer_mib = result.peer.peak_mib;
  std::vector<Figure> figures{
      {"default_us", "not fixed, us", 1, step.default_us},
      {"default_ratio", "over fixed", 3, step.default_us / result.time.median},
      {"peak_mib", "peak MiB", 1, step.peak_mib},
      {"peer_peak_mib", "eager peer", 1, peer_mib},
      {"memory_ratio", "ratio", 2, peer_mib ? std::optional(step.peak_mib / *peer_mib) : std::nullopt},
      {"first_call_s", "first call, s", 2, step.first_call_s},
      {"warm_call_s", "with a warm cache", 2, step.warm_call_s},
      {"repeated_steps", "steps repeated", 0, static_cast<double>(step.losses.size())},
      {"loss_gap", "loss gap", 4, largest_gap(step.losses, step.eager_losses)},
      {"loss_drift", "drift / chance", 4, drift(step.losses, step.eager_losses) / step.chance, loss_tolerance}};
  const Json limits = result.source.fields().value("limits", Json::object());
  for (Figure& figure : figures) {
    if (device.is_cuda() && limits.contains(figure.key)) figure.limit = limits[figure.key].get<double>();
  }
  return figures;
}

}  // namespace

void print_steps(std::ostream& out, const std::vector<Result>& results, Device device) {
  Table rows{{"compiled step"}};
  for (const Result& result : results) {
    if (!result.step) continue;
    rows.push_back({result.source.name()});
    for (const Figure& figure : figures_of(result, *result.step, device)) {
      if (rows.size() == 2) rows.front().emplace_back(figure.heading);
      rows.back().push_back(figure.cell());
    }
  }
  if (rows.size() > 1) print_table(out << '\n', rows, rows.front().size() - 1);
}

Json step_json(const Result& result, Device device) {
  Json line = Json::object();
  if (!result.step) return line;
  for (const Figure& figure : figures_of(result, *result.step, device)) {
    if (figure.value) line[figure.key] = *figure.value;
    if (figure.is_judged()) line[std::string(figure.key) + "_met"] = figure.is_met();
  }
  line.update({{"losses", result.step->losses}, {"eager_losses", result.step->eager_losses}});
  return line;
}

}  // namespace bench
