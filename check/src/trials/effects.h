#pragma once

#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "kiln/kernel/require.h"
#include "src/gradcheck/differences.h"

/// What a call leaves behind, and how two such results are compared.
namespace kiln::checking {

using detail::concat;
using detail::gradients::coarser;
using detail::gradients::Dice;
using detail::gradients::ModuleState;
using detail::gradients::precision_of;
using detail::gradients::typical_size;

enum class Role { output, written_input, gradient };

/// Such as "output 0", or the name that the operand was given.
std::string name_in(const std::vector<std::string>& names, const char* kind, size_t i);

/// One tensor that a call has written.
struct Result {
  Result(std::string name, Tensor on_cpu, Role kind = Role::output);

  std::string operand;
  Role role;
  Tensor tensor;  // contiguous, on the CPU
  std::vector<double> values;
  /// For each element, by how much more than the tolerance it may differ. Infinite: it is not compared at all.
  std::vector<double> slack;

  /// Such as "the gradient of weight".
  std::string title() const;
};

/// By role, and the operand's number. Where one is missing, nothing is known or wanted.
using Effects = std::map<std::pair<Role, size_t>, Result>;

/// Fetches a tensor from any device, unless it is undefined.
void add_result(Effects& effects, Role role, size_t index, std::string operand, const Tensor& tensor);

/// Whether this holds for every element of every output.
bool all_outputs(const Effects& effects, bool (*holds)(double));
/// The number of elements in all the outputs.
int64_t output_elements(const Effects& effects);

/// A floating value may be off by a few roundings of the coarser of `dtype` and its own, relative to its size plus a
/// floor. That is 1, or for a gradient its largest element if that is larger.
struct Tolerance {
  DType dtype = DType::f64;
  double scale = 1;
  /// For samples that nobody has chosen to suit that floor. It is then a typical element of the result.
  bool is_adaptive = false;

  double relative() const;
};

/// "output 0 is 3 at [0, 1] but should be 4 (2 of 6 elements differ)", or nothing. NaN agrees only with NaN.
std::optional<std::string> difference(const Result& actual, const Result& wanted, const Tolerance& tolerance);

/// A result that differs from what was wanted.
struct Difference {
  const Result* result;
  std::string text;
};
std::vector<Difference> differences(const Effects& actual, const Effects& wanted, const Tolerance& tolerance);

/// What two runs of the same call must have in common.
enum class Sameness { bits, values };  // the latter allows for a sum in another order

/// Where two runs differ.
struct Change {
  std::vector<int64_t> places;
  std::string text;  // "at [0, 1] is 3, then 4"
};
std::optional<Change> change_between(const Result& first, const Result& second, Sameness sameness);

/// Such as "f32 [3, 7], none, i64 [3]".
std::string describe(const TensorList& inputs);

}  // namespace kiln::checking
