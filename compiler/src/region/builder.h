#pragma once

#include <map>
#include <set>

#include "row_call.h"

namespace kiln::detail {

/// What a region may hold.
struct RegionLimits {
  int64_t weight_bytes;
  int64_t outer_elements;  // in the totals of outer products
};

/// Makes a region's steps of calls, which it is given in order. It follows each column of the tensors that they write,
/// so that a later call reads the value, and not memory.
class RegionBuilder {
 public:
  RegionBuilder(const Rewriter& rewriter, Device device, int64_t rows, const RegionLimits& limits)
      : rewriter_(rewriter), limits_(limits), region_{device, rows} {}

  /// False if the call cannot be in the region with the earlier ones, after which the builder is of no more use.
  bool add(int step, const RowCall& call);
  /// The earlier call that stood in the way of that one, or -1.
  int obstacle() const { return obstacle_; }

  /// After the last call. It stores what others need, and drops the steps that nothing needs.
  Region& finish();

  /// Once the region has its tiles: the tensors of its totals, and the body that replaces its calls.
  TensorList total_tensors() const;
  TensorList call(Region& region);

 private:
  using Step = Region::Step;
  using Kind = Step::Kind;

  struct Source {
    int value = -1, column = 0;
  };
  /// A storage that the calls write. Its `columns` are those of each row; there are none if it cannot be read so.
  struct Written {
    int writer;
    Tensor tensor;
    std::vector<Source> columns = {};
    std::vector<std::pair<Tensor, Step>> stores = {};
  };
  /// A tensor that is a total's sum over `dims`, once that is seen as [parts, sizes...]. One with no total has been
  /// taken into another's.
  struct Sum {
    Tensor result;
    std::optional<size_t> total = {};
    Shape sizes = {}, dims = {};
    int root = -1;
  };

  bool add_product(const Product& product, bool is_outer);
  bool add_formula(const RowFormula& formula, std::vector<int>& values);
  bool add_total(const RowFormula& formula, const Formula::Store& store, const std::vector<int>& values);
  bool add_sum(Step step, const Region::Total& total, Sum sum);
  int read(const RowFormula& formula, const Formula::Array& array);
  int read_matrix(const Tensor& matrix);
  int recall(const std::vector<Source>& sources);
  bool write(const RowFormula& formula, const Formula::Array& array, int value);
  bool is_from_outside(const Tensor& tensor);
  size_t input_for(const Tensor& tensor, bool is_written);
  int append(Step step);

  const Rewriter& rewriter_;
  RegionLimits limits_;  // what is left of them
  Region region_;
  std::vector<int> members_;
  int obstacle_ = -1;
  TensorList inputs_;
  std::map<const Storage*, Written> written_;
  std::vector<const Storage*> in_order_;  // its keys, as they came
  std::set<const Storage*> loaded_;
  std::vector<Sum> sums_;
  std::vector<std::function<void()>> preparations_;
};

}  // namespace kiln::detail
