#include <algorithm>
#include <iomanip>
#include <map>
#include <ostream>
#include <tuple>

#include "kiln/detail/counted.h"
#include "kiln/kernel/require.h"
#include "kiln/profiler.h"
#include "printable.h"
#include "profile_words.h"

namespace kiln {
namespace {

using detail::concat;
using detail::printable;
using Table = std::vector<std::vector<std::string>>;

std::string fixed(double value, int decimals) { return concat(std::fixed, std::setprecision(decimals), value); }

std::string milliseconds(double seconds) { return fixed(seconds * 1e3, 3); }

size_t width_of(const std::string& text) {
  return std::ranges::count_if(text,
                               [](char byte) { return (byte & 0xC0) != 0x80; });  // the first byte of each character
}

/// The first `text_columns` stand to the left, and the numbers after them to the right.
void print(std::ostream& out, const Table& table, size_t text_columns) {
  std::vector<size_t> widths(table[0].size());
  for (const auto& row : table) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], width_of(row[i]));
  }
  for (const auto& row : table) {
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string padding(widths[i] - width_of(row[i]), ' ');
      out << (i > 0 ? "  " : "") << (i < text_columns ? row[i] + padding : padding + row[i]);
    }
    out << '\n';
  }
}

Table op_table(const std::vector<Profile::Row>& rows) {
  Table table = {{"op", "phase", "kernel", "device", "calls", "total ms", "mean us", "share", "GB/s", "GFLOP/s"}};
  for (const Profile::Row& row : rows) {
    table.push_back({printable(row.op), printable(detail::part_of_step(row)), printable(row.kernel),
                     to_string(row.device), concat(row.calls), milliseconds(row.seconds),
                     fixed(row.seconds * 1e6 / static_cast<double>(row.calls), 1), fixed(row.share * 100, 1) + '%',
                     fixed(row.gigabytes_per_second(), 1), fixed(row.gigaflops(), 1)});
  }
  return table;
}

std::string totals(const Profile& profile) {
  std::map<Phase, double> seconds;
  for (const Profile::Launch& launch : profile.launches) seconds[launch.phase] += launch.seconds;
  double all = 0;
  std::string parts;
  for (const auto& [phase, taken] : seconds) {
    all += taken;
    parts += concat(parts.empty() ? ": " : ", ", detail::phase_name(phase), ' ', milliseconds(taken));
  }
  return concat(detail::counted(profile.launches.size(), "kernel"), " took ", milliseconds(all), " of ",
                milliseconds(profile.seconds), " ms", parts);
}

/// A row for each name, in the order of first use.
Table range_table(const std::vector<Profile::Range>& ranges) {
  std::map<std::string, size_t> places;
  std::vector<std::pair<Profile::Range, int64_t>> sums;
  for (const Profile::Range& range : ranges) {
    const auto [place, is_new] = places.try_emplace(range.name, sums.size());
    if (is_new) sums.emplace_back(Profile::Range{range.name}, 0);
    auto& [sum, calls] = sums[place->second];
    sum.host_seconds += range.host_seconds;
    sum.kernel_seconds += range.kernel_seconds;
    ++calls;
  }
  Table table = {{"range", "calls", "host ms", "kernel ms"}};
  for (const auto& [sum, calls] : sums)
    table.push_back(
        {printable(sum.name), concat(calls), milliseconds(sum.host_seconds), milliseconds(sum.kernel_seconds)});
  return table;
}

}  // namespace

std::vector<Profile::Row> Profile::by_op() const {
  std::map<std::tuple<std::string_view, std::string_view, DeviceType, int, Phase, std::string_view>, size_t> places;
  std::vector<Row> rows;
  double all = 0;
  for (const Launch& launch : launches) {
    const auto [place, is_new] = places.try_emplace(
        {launch.op, launch.kernel, launch.device.type(), launch.device.index(), launch.phase, launch.backward_of},
        rows.size());
    if (is_new) rows.push_back({{launch.op, launch.kernel, launch.device, launch.phase, launch.backward_of}});
    Row& row = rows[place->second];
    ++row.calls;
    row.seconds += launch.seconds;
    row.bytes += launch.bytes;
    row.operations += launch.operations;
    all += launch.seconds;
  }
  for (Row& row : rows) row.share = all > 0 ? row.seconds / all : 0;
  std::ranges::stable_sort(rows, std::greater(), &Row::seconds);
  return rows;
}

std::ostream& operator<<(std::ostream& out, const Profile& profile) {
  if (!profile.launches.empty()) print(out, op_table(profile.by_op()), 4);
  out << totals(profile) << '\n';
  if (!profile.ranges.empty()) print(out << '\n', range_table(profile.ranges), 1);
  return out;
}

}  // namespace kiln
