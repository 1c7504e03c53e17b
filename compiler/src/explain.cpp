#include "explain.h"

#include <algorithm>
#include <iomanip>
#include <numeric>

#include "kiln/detail/counted.h"
#include "kiln/detail/readable_bytes.h"

namespace kiln::detail {
namespace {

using Row = std::vector<std::string>;

std::string fixed(double value) { return concat(std::fixed, std::setprecision(1), value); }
std::string microseconds(double seconds) { return fixed(seconds * 1e6) + " us"; }
/// A user's name must not break the table, nor steer a terminal.
std::string one_line(std::string text) {
  std::ranges::replace_if(
      text, [](unsigned char byte) { return byte < 0x20 || byte == 0x7f; }, '?');
  return text;
}

/// The first few of a list, and how many more there are.
std::string joined(const std::vector<std::string>& items, size_t most) {
  std::string text;
  for (size_t i = 0; i < std::min(items.size(), most); ++i) text += (i == 0 ? "" : ", ") + items[i];
  return items.size() > most ? concat(text, " and ", items.size() - most, " more") : text;
}

std::string shapes_of(const TensorList& tensors) {
  std::vector<std::string> shapes;
  for (const Tensor& tensor : tensors) {
    if (tensor.defined()) shapes.push_back(concat(tensor.dtype(), ' ', tensor.shape()));
  }
  return joined(shapes, 3);
}

std::string origin_of(const Origin& origin) {
  std::string text = origin.module.empty() ? "" : "module " + origin.module;
  const auto add = [&](const std::string& part) { text += (text.empty() ? "" : ", ") + part; };
  if (origin.phase == Phase::update) add("update");
  if (origin.phase == Phase::backward)
    add(origin.backward_of != nullptr ? "backward of " + origin.backward_of->name() : "backward");
  return text;
}

std::string details_of(const Call& call, const Origin& origin) {
  std::string text = shapes_of(call.inputs());
  if (!call.outputs().empty()) text += " -> " + shapes_of(call.outputs());
  std::vector<std::string> fused;
  fused.reserve(origin.fused.size());
  for (const Op* op : origin.fused) fused.push_back(op->name());
  return fused.empty() ? text : text + "; fuses " + joined(fused, 12);
}

/// The first `numbers` columns are set to the right.
std::string table_of(const std::vector<Row>& rows, size_t numbers) {
  std::vector<size_t> widths(rows.front().size());
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const Row& row : rows) {
    for (size_t i = 0; i + 1 < row.size(); ++i) {
      const std::string gap(widths[i] - row[i].size(), ' ');
      text += (i < numbers ? gap + row[i] : one_line(row[i]) + gap) + "  ";
    }
    text += one_line(row.back()) + '\n';
  }
  return text;
}

/// For each call, whether it is on the longest chain of dependent ones.
std::vector<bool> critical_calls(const Blueprint& blueprint, const Measurement& times) {
  return find_critical_path(find_dependencies({blueprint.tasks.begin() + 1, blueprint.tasks.end() - 1}), times.calls);
}

std::string floor_line(const Program& program) {
  if (program.calls.empty()) return "";
  const Floor floor = floor_of(program);
  return concat("floor: ", microseconds(floor.moving), " to move the ",
                readable_bytes(static_cast<size_t>(floor.uncached_bytes)), " of ",
                readable_bytes(static_cast<size_t>(floor.total.bytes)), " that the cache cannot hold, ",
                microseconds(floor.computing), " for ", fixed(floor.total.operations / 1e6), " million operations\n");
}

std::string summary_of(const Measurement& times, const std::vector<bool>& is_critical, bool is_graph) {
  double critical = 0;
  for (size_t i = 0; i < times.calls.size(); ++i) critical += is_critical[i] ? times.calls[i] : 0;
  std::string text = "step: " + microseconds(times.step);
  if (is_graph) {
    text += concat(", or ", microseconds(times.step_on_one_lane), " on one lane; the host launches it in ",
                   microseconds(times.launch_on_host));
  }
  return concat(text, "\nall calls: ", microseconds(std::accumulate(times.calls.begin(), times.calls.end(), 0.0)),
                "\ncritical path (*): ", microseconds(critical), " in ",
                counted(std::ranges::count(is_critical, true), "call"), '\n');
}

std::string notes_of(const Program& program) {
  std::string text;
  size_t bytes = 0;
  for (const WeightCopy& kept : program.weight_copies) bytes += kept.copy.nbytes();
  if (bytes > 0) {
    text = concat("kept between calls: ", readable_bytes(bytes), " of the planned memory, for ",
                  counted(program.weight_copies.size(), "weight"), " in 16 bits\n");
  }
  for (const std::string& note : program.notes) text += one_line(note) + '\n';
  return text;
}

}  // namespace

std::string describe(const Program& program, const Blueprint& blueprint, const CompileStats& stats,
                     const std::optional<Measurement>& times) {
  const std::vector<bool> is_critical = times ? critical_calls(blueprint, *times) : std::vector<bool>();
  std::vector<Row> rows = {{"#", "lane", "op", "kernel", "from", "tensors"}};
  if (times) rows[0].insert(rows[0].begin() + 2, "us ");
  for (size_t i = 0; i < program.calls.size(); ++i) {
    const Call& call = program.calls[i];
    Row row = {concat(i),
               concat(blueprint.schedule.slots[i + 1].lane),
               call.op().name(),
               CallAccess::kernel(call).name,
               origin_of(program.origins[i]),
               details_of(call, program.origins[i])};
    if (times) row.insert(row.begin() + 2, fixed(times->calls[i] * 1e6) + (is_critical[i] ? '*' : ' '));
    rows.push_back(std::move(row));
  }
  const std::string text =
      concat(counted(stats.calls, "call"), stats.is_graph ? " as one CUDA graph on " : " as a list on ",
             counted(stats.lanes, "lane"), ", in ", readable_bytes(stats.planned_bytes), " of planned memory\n",
             table_of(rows, times ? 3 : 2), notes_of(program));
  return times ? text + summary_of(*times, is_critical, stats.is_graph) + floor_line(program) : text;
}

}  // namespace kiln::detail
