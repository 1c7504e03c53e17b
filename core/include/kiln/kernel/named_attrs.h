#pragma once

#include <functional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "kiln/kernel/op.h"

namespace kiln {

/// Numbers for an op's attributes, each with its name.
using AttrValues = std::vector<std::pair<std::string, Scalar>>;

namespace detail {

struct AttrField {
  std::string name;
  /// Writes a value into the struct at this address. Returns false if the member cannot hold it.
  std::function<bool(void*, Scalar)> set;
};

struct AttrNames {
  std::vector<AttrField> fields;
  /// The attributes that start as the struct's defaults, and are then changed through their address.
  std::function<Attrs(const std::function<void(void*)>&)> make;
};

const Op& name_attrs(const Op& op, AttrNames names);

template <class Member>
bool holds(Scalar value) {
  if constexpr (std::is_enum_v<Member>) {
    return holds<std::underlying_type_t<Member>>(value);
  } else if constexpr (std::is_integral_v<Member>) {
    const auto whole = value.as<int64_t>();
    return value.dtype() != DType::f64 && static_cast<int64_t>(static_cast<Member>(whole)) == whole &&
           (std::is_signed_v<Member> || whole >= 0);
  } else {
    return true;
  }
}

}  // namespace detail

/// A name for a member of the struct `T`: a number, a bool, or an enum, which is given as its integer.
template <class T>
class NamedAttr {
 public:
  template <class Member>
  NamedAttr(std::string name, Member T::*member) : field_{std::move(name), nullptr} {
    static_assert(std::is_arithmetic_v<Member> || std::is_enum_v<Member>, "only numbers, bools and enums have names");
    field_.set = [member](void* attrs, Scalar value) {
      if (!detail::holds<Member>(value)) return false;
      using Number = std::conditional_t<std::is_floating_point_v<Member>, double, int64_t>;
      static_cast<T*>(attrs)->*member = static_cast<Member>(value.as<Number>());
      return true;
    };
  }

 private:
  template <class Struct>
  friend const Op& name_attrs(const std::vector<NamedAttr<Struct>>& members, const Op& op);

  detail::AttrField field_;
};

/// Names an op's attributes, so that callers who do not know `T`, such as Python's, can give them. Returns the op.
///
///     const Op& named = name_attrs<UnitRows>({{"eps", &UnitRows::eps}}, unit_rows_op);
template <class T>
const Op& name_attrs(const std::vector<NamedAttr<T>>& members, const Op& op) {
  detail::AttrNames names;
  for (const NamedAttr<T>& member : members) names.fields.push_back(member.field_);
  names.make = [](const std::function<void(void*)>& change) {
    T attrs{};
    change(&attrs);
    return Attrs(attrs);
  };
  return detail::name_attrs(op, std::move(names));
}

/// The op's attributes with these values, and its struct's defaults for the rest. Empty if it has no names for them.
/// An unknown name is an error, and so is a value that its member cannot hold.
Attrs make_attrs(const Op& op, const AttrValues& values);

}  // namespace kiln
