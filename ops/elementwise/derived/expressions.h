#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "elementwise/derived/graph.h"

namespace kiln::detail::derived {

/// As much of a C++ type as a value depends on. All floating types are the functor's `T`.
enum class Type { boolean, integer, floating };

struct Value {
  int node;
  Type type;
};

struct Variable {
  std::string_view name;
  Type type;
  std::vector<int> elements;  // one, unless it is an array
};

/// One way through a functor's branches: the condition under which it is taken, and the variables along it.
struct Path {
  int condition = Graph::one;
  std::vector<Variable> variables = {};

  bool is_taken() const { return condition != Graph::zero; }
};

/// Reads C++ expressions, and adds what they compute to a graph. The text has been through a compiler, so whatever is
/// not understood here is an error only of being too hard.
class ExpressionReader {
 public:
  /// With `is_formula`, the text is kiln's own, and calls primitives by their names.
  ExpressionReader(Graph& graph, std::string_view text, bool is_formula);

  /// A formula of primitives.cpp, whose variables are a, b, c, y and d.
  static Value formula(Graph& graph, const char* text, const std::vector<Value>& values);

 protected:
  std::string_view peek(size_t ahead = 0) const { return next_ + ahead < tokens_.size() ? tokens_[next_ + ahead] : ""; }
  std::string_view take() { return tokens_[std::min(next_++, tokens_.size() - 1)]; }
  bool accept(std::string_view token);
  void expect(std::string_view token);
  /// Fails with `what`, and the text from the next token on.
  [[noreturn]] void refuse(const std::string& what) const;

  Value expression();
  Value combined(std::string_view symbol, Value a, Value b);
  int converted(Value value, Type type);
  /// Takes the name of a type, if one comes next.
  std::optional<Type> accept_type();
  /// Null if the next token is not a variable's name.
  Variable* next_variable();
  /// Takes a variable's name, with its index if it has one, and gives the element's place.
  size_t take_element(const Variable& variable);

  Graph& graph_;
  Path path_;
  size_t next_ = 0;

 private:
  Value binary(int lowest_precedence);
  Value unary();
  Value primary();
  Value number();
  Value in_parentheses(Type type);
  Value call();
  std::string_view function_named(const std::string& name) const;

  std::vector<std::string_view> tokens_;
  bool is_formula_;
};

}  // namespace kiln::detail::derived
