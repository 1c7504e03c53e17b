#pragma once

#include <kiln/kiln.h>

#include <map>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

namespace bench {

using namespace kiln;
using Json = nlohmann::ordered_json;

/// One benchmark, as cases.json describes it.
class Case {
 public:
  explicit Case(Json fields);

  const Json& fields() const { return *fields_; }
  std::string name() const { return text("name"); }
  /// Empty, false or `fallback` for a field that is not there.
  std::string text(const char* key) const;
  bool flag(const char* key) const;
  int64_t integer(const char* key, int64_t fallback) const;
  /// An error for a field that is not there.
  int64_t integer(const char* key) const;
  Shape shape() const;
  DType dtype() const;

 private:
  std::shared_ptr<const Json> fields_;
};

/// How much is timed, on one type of device.
struct Timing {
  int calls;          ///< In one replay, about.
  int replays;        ///< The median is of these.
  int least_copies;   ///< Of a case's data.
  double cold_bytes;  ///< The copies together are this large, so that no cache holds them.
  double most_bytes;  ///< Fewer calls are made where they would touch more than this.
  int steps;          ///< Of training, in one sample.
  int checked_steps;  ///< Over which a compiled step must follow the eager one, and repeat.
};

/// One list of cases.json, and what goes with it.
struct Suite {
  Timing timing;
  Case streaming;  ///< The kernel that shows the memory's bandwidth.
  std::vector<Case> cases;
  std::map<std::string, double> mean_bars;  ///< For the geometric mean of the speed-ups of the cases with this "mean".
};

/// Reads the list "kernels" or "train". An entry with "each" stands for one case for each way to take one set of
/// fields from each of its lists, and `{field}` in a name stands for that field's value.
Suite read_suite(const std::string& path, const std::string& list, Device device);

/// The cases whose names contain `filter`, or a match of it as a regular expression; an error if there is none.
/// On a CPU, one that is "large" is chosen only if the filter holds the name of its workload.
std::vector<Case> select_cases(const std::vector<Case>& cases, const std::string& filter, Device device);

}  // namespace bench
