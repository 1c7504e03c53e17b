// Several matrix products become one, by three identities in which [A B] joins columns and [A; B] joins rows:
//
//   X A, X B     are the parts of  X [A B]        queries, keys and values; a gate and what it gates
//   A X, B X     are the parts of  [A; B] X       those layers' weight gradients; one layer on many time steps
//   A X + B Y    is                [A B] [X; Y]   their input's gradient; the gradient of a weight used many times
//
// The arithmetic stays the same. What is saved is launches and passes over memory, and that is weighed against the
// copies that the joins need.
#include <algorithm>

#include "../memory_plan.h"
#include "kiln/detail/trace.h"
#include "kiln/ops/arithmetic.h"
#include "kiln/ops/arrange.h"
#include "passes.h"
#include "product_parts.h"

namespace kiln::detail {
namespace {

using Products = std::vector<Product>;

/// Merged products keep their operands or results alive together. Past this many bytes of those, or this many
/// products, a launch no longer counts, and a new group starts.
constexpr double most_joined_bytes = 64 << 20;
constexpr size_t most_merged = 256;

double bytes_in(const Tensor& tensor) { return tensor.defined() ? static_cast<double>(tensor.nbytes()) : 0; }

TensorList each_of(const Products& products, Tensor Product::*part) {
  TensorList parts;
  for (const Product& product : products) {
    if ((product.*part).defined()) parts.push_back(product.*part);
  }
  return parts;
}

/// Gives the products the cheaper of their two orders, and returns its cost. A backward pass meets its pieces in the
/// opposite order to the forward pass, whose joins it can use again only in that one.
double order_by(Products& products, const std::function<double()>& cost) {
  const double as_given = cost();
  std::ranges::reverse(products);
  if (const double reversed = cost(); reversed < as_given) return reversed;
  std::ranges::reverse(products);
  return as_given;
}

class ProductMerger {
 public:
  explicit ProductMerger(Rewriter& rewriter) : rewriter_(rewriter), joins_(rewriter) {}

  void try_at(int step) {
    const std::optional<Product> product = product_at(rewriter_, step);
    if (!product || merge_sum(with_cast(rewriter_, *product)) || !product->left.defined()) return;
    if (!merge_sharing(*product, &Product::left)) merge_sharing(with_cast(rewriter_, *product), &Product::right);
  }

 private:
  /// `total` is the sum of the products and of the other addends. The steps make it.
  struct Sum {
    Products terms;
    TensorList addends;
    std::vector<int> steps;
    Tensor total;
  };

  /// Products with one operand in common, and the copies, such as a weight's cast, that must move along with them.
  struct Group {
    Products members;
    std::set<int> copies, steps;  // the steps include the copies
  };

  /// The product that makes `addend` for this add alone, if it can be merged with `first`.
  std::optional<Product> term_of(int add, const Tensor& addend, const Product& first) const {
    int step = rewriter_.last_writer(add, addend);
    if (const Link cast = link_at(rewriter_, step, "copy")) step = rewriter_.last_writer(step, cast->input(0));
    std::optional<Product> term = product_at(rewriter_, step);
    if (!term || term->bias.defined() || term->left.defined() != first.left.defined()) return {};
    term = with_cast(rewriter_, *term);
    if (!shares_storage(term->result, addend) || rewriter_.only_reader(term->steps.back(), addend) != add) return {};
    const bool fits =
        can_join(first.right, term->right, 0) && can_join(term->right, first.right, 0) &&
        (!first.left.defined() || (can_join(first.left, term->left, 1) && can_join(term->left, first.left, 1)));
    return fits ? term : std::nullopt;
  }

  /// What `add` adds to `value`, element for element of their storages; undefined if it is any other kind of add.
  Tensor addend_of(const Link& add, const Tensor& value) const {
    if (!add || !add->has_input(0) || !add->has_input(1)) return {};
    const Tensor &a = add->input(0), &b = add->input(1), &out = add->output();
    const auto is_like_out = [&](const Tensor& input) { return is_same_layout(input, out) && covers_storage(input); };
    if (!is_like_out(a) || !is_like_out(b) || !covers_storage(out) || shares_storage(a, b)) return {};
    return !rewriter_.is_new_at(add.step, out) ? Tensor() : shares_storage(a, value) ? b : a;
  }

  /// Follows a product's result from add to add, up to the last that adds another product.
  Sum sum_from(const Product& first) const {
    Sum sum{{first}, {}, first.steps, first.result};
    TensorList addends;
    std::vector<int> adds;
    Tensor value = first.result;
    double room = std::max(most_joined_bytes, 8 * bytes_in(value)) - bytes_in(first.left) - bytes_in(first.right);
    int step = first.steps.back();
    for (size_t count = 1; count < most_merged; ++count) {
      const Link add = link_at(rewriter_, rewriter_.only_reader(step, value).value_or(-1), "add");
      const Tensor addend = addend_of(add, value);
      if (!addend.defined()) break;
      step = adds.emplace_back(add.step);
      value = storage_as(add->output(), first.result.shape());
      const std::optional<Product> term = term_of(add.step, addend, first);
      room -= term ? bytes_in(term->left) + bytes_in(term->right) : bytes_in(addend);
      if (room < 0) break;
      if (!term) {
        addends.push_back(storage_as(addend, value.shape()));
        continue;
      }
      sum.terms.push_back(*term);
      sum.addends = addends;
      sum.steps.insert(sum.steps.end(), term->steps.begin(), term->steps.end());
      sum.steps.insert(sum.steps.end(), adds.begin(), adds.end());
      sum.total = value;
      adds.clear();
    }
    return sum;
  }

  // Terms in f16 that are added in f32 stay apart, since their sum in f16 could overflow.
  bool merge_sum(const Product& first) {
    if (first.bias.defined() || (first.right.dtype() == DType::f16 && first.steps.size() > 1)) return false;
    Sum sum = sum_from(first);
    if (sum.terms.size() < 2) return false;
    std::ranges::reverse(sum.terms);  // most sums are gradients
    Pieces left{{}, 1}, right{{}, 0};
    const auto take_pieces = [&] {
      left.matrices = each_of(sum.terms, &Product::left);
      right.matrices = each_of(sum.terms, &Product::right);
      return joins_.cost_of(left, sum.steps.back()) + joins_.cost_of(right, sum.steps.back());
    };
    const double saved_by_each = bytes_per_launch(sum.total.device()) + 2 * bytes_in(sum.total);
    if (order_by(sum.terms, take_pieces) >= static_cast<double>(sum.terms.size() - 1) * saved_by_each) return false;
    take_pieces();

    const bool is_merged = rewriter_.replace(sum.steps, {sum.total}, [&]() -> TensorList {
      const Tensor joined_left = first.left.defined() ? left.join() : Tensor();
      Tensor total = multiply(joined_left, right.join()).to(sum.total.dtype());
      for (const Tensor& addend : sum.addends) total = total + addend;
      return {total};
    });
    if (!is_merged) return false;
    joins_.add(left.matrices);
    joins_.add(right.matrices);
    return true;
  }

  /// Adds a product to the group, if it reads no other member's result and all can still run together.
  bool admit(Group& group, const Product& product) const {
    const int start = group.members.empty() ? product.steps[0] : group.members[0].steps[0];
    std::set<int> copies = group.copies, steps = group.steps;
    for (const Tensor* operand : {&product.left, &product.right, &product.bias}) {
      const int writer = operand->defined() ? rewriter_.last_writer(product.steps[0], *operand) : -1;
      if (group.steps.contains(writer) && !group.copies.contains(writer)) return false;
      const Link copy = writer > start ? link_at(rewriter_, writer, "copy") : Link();
      if (!copy || !rewriter_.is_new_at(writer, *operand)) continue;
      if (rewriter_.last_writer(writer, copy->input(0)) < start) copies.insert(writer);
    }
    steps.insert(copies.begin(), copies.end());
    steps.insert(product.steps.begin(), product.steps.end());
    if (!rewriter_.meeting_place({steps.begin(), steps.end()})) return false;
    group.members.push_back(product);
    group.copies = std::move(copies);
    group.steps = std::move(steps);
    return true;
  }

  /// The products from `first` on whose operand `shared` is the same, and whose `own` can be joined along `dim`.
  Group group_from(const Product& first, Tensor Product::*shared, Tensor Product::*own, int dim) const {
    const bool is_left = shared == &Product::left;
    Group group;
    double room = most_joined_bytes;
    for (int step = first.steps[0]; step < rewriter_.size(); step = rewriter_.next_user(step, first.*shared)) {
      std::optional<Product> product = product_at(rewriter_, step);
      if (!product || !product->left.defined() || !is_same_view((*product).*shared, first.*shared)) continue;
      if (!is_left) product = with_cast(rewriter_, *product);
      const bool has_same_bias = product->bias.defined() == first.bias.defined() &&
                                 (is_left || !first.bias.defined() || is_same_view(product->bias, first.bias));
      room -= std::max(bytes_in(product->result), bytes_in((*product).*own));
      const bool fits = has_same_bias && room >= 0 && can_join(first.*own, (*product).*own, dim) &&
                        can_join(first.result, product->result, dim);
      if (!fits || group.members.size() == most_merged || !admit(group, *product)) break;
    }
    return group;
  }

  /// Each member's part of the joined result.
  static TensorList parts_of(const Tensor& joined, const Products& members, int dim) {
    TensorList parts;
    int64_t start = 0;
    for (const Product& member : members) {
      parts.push_back(joined.slice(dim, start, start + member.result.size(dim)));
      start += member.result.size(dim);
    }
    return parts;
  }

  /// What it costs that the results become parts of one.
  double cost_of_parting(const Products& members, int dim) const {
    Layout layout = impl_of(members[0].result);
    layout.shape[dim] = 0;
    for (const Product& member : members) layout.shape[dim] += member.result.size(dim);
    layout.strides = contiguous_strides(layout.shape);
    const auto storage = std::make_shared<Storage>(layout.device, span_bytes(layout));
    const TensorList parts = parts_of(make_tensor(layout, storage), members, dim);
    double cost = 0;
    for (size_t i = 0; i < members.size(); ++i) {
      const Tensor& result = members[i].result;
      const int step = members[i].steps.back();
      const bool is_laid_in_place = parts[i].is_contiguous() && is_aligned(parts[i], plan_alignment);
      if (!is_laid_in_place && !can_read_slice(rewriter_, step, result, parts[i]))
        cost += bytes_per_launch(layout.device) + 2 * bytes_in(result);
      // A product by itself can do the work of its one elementwise reader as it stores its result.
      const Call* const reader = rewriter_.call(rewriter_.only_reader(step, result).value_or(-1));
      const bool is_epilogue = reader != nullptr && reader->op().record().elementwise && reader->op().name() != "copy";
      if (is_epilogue && !rewriter_.is_visible(result)) cost += 2 * bytes_in(result);
    }
    return cost;
  }

  /// Puts the parts of what `body` makes in place of the members' results.
  bool replace_by_parts(const Group& group, int dim, const std::function<Tensor()>& body) {
    const TensorList results = each_of(group.members, &Product::result);
    TensorList parts;
    const bool is_replaced = rewriter_.replace({group.steps.begin(), group.steps.end()}, results, [&] {
      for (const int copy : group.copies) current_tracer()->add(*rewriter_.call(copy));
      return parts = parts_of(body().to(results[0].dtype()), group.members, dim);
    });
    for (size_t i = 0; is_replaced && i < parts.size(); ++i)
      read_slice(rewriter_, rewriter_.next_writer(-1, results[i]), results[i], parts[i]);
    return is_replaced;
  }

  bool merge_sharing(const Product& first, Tensor Product::*shared) {
    const bool is_left = shared == &Product::left;
    if (weighed_.contains({first.steps[0], is_left})) return false;
    const auto own = is_left ? &Product::right : &Product::left;
    const int dim = is_left ? 1 : 0;
    Group group = group_from(first, shared, own, dim);
    if (group.members.size() < 2) return false;
    for (const int step : group.steps) weighed_.emplace(step, is_left);
    const double joining = order_by(group.members, [&] {
      return joins_.cost_of({each_of(group.members, own), dim}, *group.steps.rbegin());
    });
    const Pieces pieces{each_of(group.members, own), dim};
    const bool joins_biases = is_left && first.bias.defined();
    const double launch = bytes_per_launch(first.result.device());
    const double saved = static_cast<double>(group.members.size() - 1) * (launch + bytes_in(first.*shared));
    if (saved <= joining + (joins_biases ? launch : 0) + cost_of_parting(group.members, dim)) return false;

    const bool is_merged = replace_by_parts(group, dim, [&] {
      const Tensor joined = pieces.join();
      if (!is_left) return multiply(joined, first.right, first.bias);
      return multiply(first.left, joined, joins_biases ? cat(each_of(group.members, &Product::bias), 0) : Tensor());
    });
    if (!is_merged) return false;
    joins_.add(pieces.matrices);
    if (!is_left) merge_bias_gradients(pieces.matrices, first.steps[0]);
    return true;
  }

  /// Layers whose weight gradients have become one product get one sum for their biases, over the same join.
  void merge_bias_gradients(const TensorList& lefts, int after) {
    Group group;
    for (const Tensor& left : lefts) {
      for (const int reader : rewriter_.readers(after, left)) {
        const std::optional<Product> sum = product_at(rewriter_, reader);
        if (!sum || sum->left.defined() || !is_same_view(sum->right, left.transpose(0, 1))) continue;
        const Product member = with_cast(rewriter_, *sum);
        if (!group.members.empty() && member.result.dtype() != group.members[0].result.dtype()) return;
        group.members.push_back(member);
        group.steps.insert(member.steps.begin(), member.steps.end());
        break;
      }
    }
    if (group.members.size() != lefts.size() || group.steps.size() < lefts.size()) return;
    replace_by_parts(group, 1, [&] { return multiply({}, Pieces{each_of(group.members, &Product::right), 1}.join()); });
  }

  Rewriter& rewriter_;
  Joins joins_;
  std::set<std::pair<int, bool>> weighed_;  // the steps that have been in a group, and whether it shared the left
};

}  // namespace

void merge_products(Rewriter& rewriter) {
  ProductMerger merger(rewriter);
  for (int step = 0; step < rewriter.size(); ++step) merger.try_at(step);
}

}  // namespace kiln::detail
