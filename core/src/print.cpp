#include <algorithm>
#include <cmath>
#include <iomanip>
#include <ostream>
#include <sstream>
#include <string>
#include <vector>

#include "kiln/detail/trace.h"
#include "kiln/tensor.h"

namespace kiln {
namespace {

constexpr int64_t most_elements = 1000;  // beyond which long dimensions show only their ends
constexpr int64_t edge_items = 3;

/// The elements that are shown, in row-major order. Only they are read from the device.
template <class T>
void collect_shown(const Tensor& tensor, bool shorten, std::vector<T>& shown) {
  const auto is_long = [](int64_t size) { return size > 2 * edge_items; };
  if (!shorten || std::none_of(tensor.shape().begin(), tensor.shape().end(), is_long)) {
    const std::vector<T> values = tensor.to_vector<T>();
    shown.insert(shown.end(), values.begin(), values.end());
    return;
  }
  const int64_t size = tensor.size(0);
  for (int64_t i = 0; i < size; ++i) {
    if (is_long(size) && i == edge_items) i = size - edge_items;
    collect_shown(tensor[i], shorten, shown);
  }
}

/// One notation for all, so that the columns line up.
std::vector<std::string> format_floats(const std::vector<double>& values) {
  bool whole = true, extreme = false;
  for (const double value : values) {
    if (!std::isfinite(value) || value == 0) continue;
    whole = whole && value == std::floor(value);
    extreme = extreme || std::abs(value) >= 1e8 || std::abs(value) < 1e-4;
  }
  std::vector<std::string> cells;
  for (const double value : values) {
    std::ostringstream cell;
    cell << (extreme ? std::scientific : std::fixed) << std::showpoint << std::setprecision(whole && !extreme ? 0 : 4)
         << value;
    cells.push_back(std::isnan(value) ? "nan" : cell.str());
  }
  return cells;
}

std::vector<std::string> format_cells(const Tensor& tensor, bool shorten) {
  if (is_floating(tensor.dtype())) {
    std::vector<double> values;
    collect_shown(tensor, shorten, values);
    return format_floats(values);
  }
  std::vector<int64_t> values;
  collect_shown(tensor, shorten, values);
  std::vector<std::string> cells;
  cells.reserve(values.size());
  for (const int64_t value : values) {
    cells.push_back(tensor.dtype() != DType::boolean ? std::to_string(value) : value != 0 ? "true" : "false");
  }
  return cells;
}

/// Writes the cells in nested brackets.
class Nesting {
 public:
  explicit Nesting(const Tensor& tensor)
      : shape_(tensor.shape()), shorten_(tensor.numel() > most_elements), cells_(format_cells(tensor, shorten_)) {
    for (const std::string& cell : cells_) width_ = std::max(width_, cell.size());
  }

  void write(std::ostream& out, int dim) {
    if (dim == shape_.rank()) {
      const std::string& cell = cells_[next_++];
      out << std::string(width_ - cell.size(), ' ') << cell;
      return;
    }
    const int inner_dims = shape_.rank() - 1 - dim;
    std::string gap = ",";
    gap.append(inner_dims, '\n').append(inner_dims == 0 ? 1 : dim + 1, ' ');
    out << '[';
    for (int64_t i = 0; i < shape_[dim]; ++i) {
      if (i > 0) out << gap;
      if (shorten_ && shape_[dim] > 2 * edge_items && i == edge_items) {
        out << "..." << gap;
        i = shape_[dim] - edge_items;
      }
      write(out, dim + 1);
    }
    out << ']';
  }

 private:
  Shape shape_;
  bool shorten_;
  std::vector<std::string> cells_;
  size_t width_ = 0;
  size_t next_ = 0;
};

}  // namespace

std::ostream& operator<<(std::ostream& out, const Tensor& tensor) {
  if (!tensor.defined()) return out << "(undefined)";
  if (detail::current_tracer() != nullptr) {
    out << "(being traced)";
  } else if (tensor.numel() == 0) {
    out << "[]";
  } else {
    Nesting(tensor.detach()).write(out, 0);
  }
  out << " (" << tensor.dtype() << ' ' << tensor.shape() << " on " << tensor.device();
  return out << (tensor.requires_grad() ? ", requires grad)" : ")");
}

}  // namespace kiln
