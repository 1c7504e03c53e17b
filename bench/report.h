#pragma once

#include <iosfwd>

#include "result.h"

namespace bench {

/// A run's results, held against the machine's ceilings and the cases' bars.
class Report {
 public:
  /// The first result is that of the streaming kernel.
  Report(const Suite& suite, Device device, double operations_per_us, std::vector<Result> results);

  /// The ceilings, an aligned table, the geometric means, a count of the bars, and the compiled steps' table.
  void print(std::ostream& out) const;
  /// The kernels of each case's call, in order.
  void print_kernels(std::ostream& out) const;
  /// One line of JSON for each case.
  void save(const std::string& path) const;

 private:
  /// Whether a bar is met; nothing where there is none, or it cannot be judged, as without a peer.
  struct Verdict {
    std::optional<bool> is_met;
    std::string bar;  ///< In words.
  };

  double floor_us(const Result& result) const;
  Verdict judge(const Result& result) const;
  std::vector<std::string> cells(const Result& result) const;
  Json json_line(const Result& result) const;
  void print_means(std::ostream& out) const;

  const Suite& suite_;
  Device device_;
  double operations_per_us_, bytes_per_us_;
  std::vector<Result> results_;
};

/// The hardware's name, and for the CPU the number of threads: times are comparable where this is the same.
std::string device_name(Device device);

}  // namespace bench
