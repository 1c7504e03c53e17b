// `einsum` gives each dimension a label, and then multiplies the operands in pairs. The labels of a pair fall into four
// groups, which become the batch, the rows, the inner dimension and the columns of one `matmul`.
#include <algorithm>
#include <array>
#include <cctype>
#include <span>

#include "kiln/detail/trace.h"
#include "kiln/kernel.h"

namespace kiln {
namespace {

/// A letter for each dimension. Those that "..." stands for get the digits, of which '0' is the last of them.
using Labels = std::string;

constexpr std::string_view dots = "...";

struct Labelled {
  Tensor tensor;
  Labels labels;

  int64_t dim_of(char label) const { return static_cast<int64_t>(labels.find(label)); }
};

bool has_label(const Labels& labels, char label) { return labels.find(label) != Labels::npos; }

/// Those of `labels` that are among `others`, or with `wanted` false those that are not.
Labels filtered(Labels labels, const Labels& others, bool wanted) {
  std::erase_if(labels, [&](char label) { return has_label(others, label) != wanted; });
  return labels;
}

/// The labels of one part of an equation, whose "...", if it has one, stands for `hidden` dimensions.
Labels labels_of(std::string part, int64_t hidden) {
  Labels digits;
  while (hidden > 0) digits += static_cast<char>('0' + --hidden);
  const size_t gap = part.find(dots);
  if (gap != Labels::npos) part.erase(gap, dots.size());
  for (const char letter : part) {
    require(std::isalpha(static_cast<unsigned char>(letter)) != 0, "'", letter,
            "' is neither a letter nor part of a single ...");
  }
  return gap != Labels::npos ? part.insert(gap, digits) : part;
}

/// An operand with its labels. A label that it repeats picks a diagonal.
Labelled labelled(const Tensor& operand, const std::string& part) {
  Labelled x{operand, labels_of(part, operand.rank() - std::ssize(labels_of(part, 0)))};
  require(std::ssize(x.labels) == operand.rank(), '"', part, "\" does not fit an operand of shape ", operand.shape());
  for (const char label : Labels(x.labels)) {
    for (size_t last = x.labels.rfind(label); last != x.labels.find(label); last = x.labels.rfind(label)) {
      const int64_t first = x.dim_of(label), second = static_cast<int64_t>(last);
      require(x.tensor.size(first) == x.tensor.size(second), '"', part, "\" repeats '", label,
              "' for different sizes of ", operand.shape());
      x = {diagonal(x.tensor, 0, first, second), x.labels.erase(last, 1).erase(first, 1) + label};
    }
  }
  return x;
}

/// Drops each dimension of size 1 that another operand has in full.
void broadcast_labels(std::vector<Labelled>& operands) {
  std::array<int64_t, 128> sizes{};
  sizes.fill(1);
  for (const Labelled& x : operands) {
    for (const char label : x.labels) {
      const int64_t size = x.tensor.size(x.dim_of(label));
      int64_t& common = sizes.at(label);
      require(size == 1 || common == 1 || size == common, "dimension ", x.dim_of(label), " of ", x.tensor.shape(),
              " does not broadcast with the size ", common, " that an earlier operand has for it");
      if (size != 1) common = size;
    }
  }
  for (Labelled& x : operands) {
    for (int dim = x.tensor.rank() - 1; dim >= 0; --dim) {
      if (x.tensor.size(dim) != sizes.at(x.labels[dim])) x = {x.tensor.squeeze(dim), x.labels.erase(dim, 1)};
    }
  }
}

Labels labels_of_result(const std::string& equation, size_t arrow, const Labels& all) {
  int64_t hidden = 0;
  while (has_label(all, static_cast<char>('0' + hidden))) ++hidden;
  if (arrow == Labels::npos) {
    Labels once = all;
    std::erase_if(once, [&](char label) { return label < 'A' || std::ranges::count(equation, label) > 1; });
    std::ranges::sort(once);
    return labels_of(std::string(dots) + once, hidden);
  }
  Labels result = labels_of(equation.substr(arrow + 2), hidden);
  for (const char label : result) {
    require(has_label(all, label), "no operand has the result's '", label, "'");
    require(std::ranges::count(result, label) == 1, "the result has '", label, "' twice");
  }
  return result;
}

Labelled summed_down_to(const Labelled& x, const Labels& needed) {
  Dims dims;
  for (const char label : filtered(x.labels, needed, false)) dims.push_back(x.dim_of(label));
  return dims.empty() ? x : Labelled{sum(x.tensor, dims), filtered(x.labels, needed, true)};
}

Tensor in_order(const Labelled& x, const Labels& labels) {
  Shape order;
  for (const char label : labels) order.push_back(x.dim_of(label));
  return x.tensor.permute(order);
}

Shape sizes_of(const Labelled& x, const Labels& labels) {
  Shape sizes;
  for (const char label : labels) sizes.push_back(x.tensor.size(x.dim_of(label)));
  return sizes;
}

/// Matrices whose rows and columns are each a group of dimensions.
Tensor as_matrices(const Labelled& x, const Labels& batch, const Labels& rows, const Labels& columns) {
  Shape shape = sizes_of(x, batch);
  if (shape.rank() > max_rank - 3) shape = {shape.numel()};
  shape.push_back(sizes_of(x, rows).numel());
  shape.push_back(sizes_of(x, columns).numel());
  return in_order(x, batch + rows + columns).reshape(shape);
}

/// The product of two operands, summed over the labels that are not `needed`.
Labelled contracted(const Labelled& first, const Labelled& second, const Labels& needed) {
  const Labelled a = summed_down_to(first, needed + second.labels), b = summed_down_to(second, needed + first.labels);
  const Labels shared = filtered(a.labels, b.labels, true);
  const Labels batch = filtered(shared, needed, true), inner = filtered(shared, needed, false);
  const Labels rows = filtered(a.labels, shared, false), columns = filtered(b.labels, shared, false);
  const Tensor left = as_matrices(a, batch, rows, inner), right = as_matrices(b, batch, inner, columns);
  Tensor product;
  if (detail::is_exporting() ? inner.empty() : left.size(-1) == 1) {
    product = left * right;
  } else if (is_floating(left.dtype()) || is_floating(right.dtype())) {
    product = matmul(left, right);
  } else {
    const Tensor terms = left.unsqueeze(-1) * right.unsqueeze(-3);
    product = sum(terms, -2).to(terms.dtype());
  }
  Shape shape = sizes_of(a, batch + rows);
  for (const int64_t size : sizes_of(b, columns)) shape.push_back(size);
  return {product.reshape(shape), batch + rows + columns};
}

Labels all_labels(std::span<const Labelled> operands) {
  Labels labels;
  for (const Labelled& x : operands) labels += x.labels;
  return labels;
}

struct Equation {
  std::vector<Labelled> operands = {};
  Labels result = {};
};

Equation parsed(std::string text, const TensorList& operands) {
  std::erase(text, ' ');
  const size_t arrow = text.find("->");
  const std::string inputs = text.substr(0, arrow) + ',';
  const auto count = std::ranges::count(inputs, ',');
  require(count == std::ssize(operands), "it has ", count, " operands but got ", operands.size());
  Equation equation;
  size_t begin = 0;
  for (const Tensor& operand : operands) {
    const size_t comma = inputs.find(',', begin);
    equation.operands.push_back(labelled(operand, inputs.substr(begin, comma - begin)));
    begin = comma + 1;
  }
  equation.result = labels_of_result(text, arrow, all_labels(equation.operands));
  broadcast_labels(equation.operands);
  return equation;
}

}  // namespace

Tensor einsum(const std::string& equation, const TensorList& operands) {
  Equation parts;
  try {
    parts = parsed(equation, operands);
  } catch (const Error& error) {
    detail::fail_in("einsum", "in \"", equation, "\", ", error.what());
  }
  Labelled total = parts.operands[0];
  for (size_t i = 1; i < operands.size(); ++i)
    total = contracted(total, parts.operands[i], parts.result + all_labels(std::span(parts.operands).subspan(i + 1)));
  return in_order(summed_down_to(total, parts.result), parts.result);
}

}  // namespace kiln
