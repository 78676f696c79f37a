#include "models/binding.h"

#include <ATen/core/jit_type.h>

#include <deque>
#include <map>
#include <optional>
#include <sstream>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "models/values.h"

namespace lowtide::core {
namespace {

using c10::IValue;
using Queue = std::deque<IValue>;

std::optional<IValue> Take(const c10::TypePtr& type, Queue& inputs);

// `value` as a `type`. What comes from a file has lost the types of its lists and dicts.
std::optional<IValue> Convert(const c10::TypePtr& type, const IValue& value) {
  Queue alone = {value};
  std::optional<IValue> converted = Take(type, alone);
  return alone.empty() ? converted : std::nullopt;
}

// Replaces a list or tuple at the front by its parts.
bool Spread(Queue& inputs) {
  const IValue front = inputs.front();
  if (!front.isList() && !front.isTuple()) return false;
  inputs.pop_front();
  const auto parts =
      front.isList() ? front.toListRef() : front.toTupleRef().elements().asArrayRef();
  inputs.insert(inputs.begin(), parts.begin(), parts.end());
  return true;
}

std::optional<IValue> TakeList(const c10::TypePtr& element, Queue& inputs) {
  c10::impl::GenericList list(element);
  Queue parts = {inputs.front()};
  if (Spread(parts)) {
    for (const IValue& part : parts) {
      std::optional<IValue> converted = Convert(element, part);
      if (!converted) return std::nullopt;
      list.push_back(*std::move(converted));
    }
    inputs.pop_front();
    return list;
  }
  for (; !inputs.empty(); inputs.pop_front()) {
    std::optional<IValue> converted = Convert(element, inputs.front());
    if (!converted) break;
    list.push_back(*std::move(converted));
  }
  return list.empty() ? std::nullopt : std::optional<IValue>(list);
}

std::optional<IValue> TakeTuple(const c10::TupleTypePtr& type, Queue& inputs) {
  Queue rest = inputs;
  Spread(rest);
  std::vector<IValue> parts;
  for (const c10::TypePtr& element : type->elements()) {
    std::optional<IValue> part = Take(element, rest);
    if (!part) return std::nullopt;
    parts.push_back(*std::move(part));
  }
  inputs = std::move(rest);
  return c10::ivalue::Tuple::createNamed(std::move(parts), type);
}

std::optional<IValue> ConvertDict(const c10::DictType& type, const IValue& value) {
  if (!value.isGenericDict()) return std::nullopt;
  c10::impl::GenericDict dict(type.getKeyType(), type.getValueType());
  for (const auto& entry : value.toGenericDict()) {
    const std::optional<IValue> key = Convert(type.getKeyType(), entry.key());
    const std::optional<IValue> part = Convert(type.getValueType(), entry.value());
    if (!key || !part) return std::nullopt;
    dict.insert(*key, *part);
  }
  return dict;
}

// Takes what makes one `type` from the front of `inputs`, or else leaves them as they are.
std::optional<IValue> Take(const c10::TypePtr& type, Queue& inputs) {
  if (inputs.empty()) return std::nullopt;
  const IValue& front = inputs.front();
  std::optional<IValue> taken;
  if (const auto* list = type->castRaw<c10::ListType>()) {
    return TakeList(list->getElementType(), inputs);
  }
  if (const auto tuple = type->cast<c10::TupleType>()) return TakeTuple(tuple, inputs);
  if (const auto* maybe = type->castRaw<c10::OptionalType>(); maybe != nullptr && !front.isNone()) {
    return Take(maybe->getElementType(), inputs);
  }
  if (const auto* dict = type->castRaw<c10::DictType>()) {
    taken = ConvertDict(*dict, front);
  } else if (type->kind() == c10::TypeKind::FloatType && front.isInt()) {
    taken = static_cast<double>(front.toInt());
  } else if (type->kind() == c10::TypeKind::TensorType ? front.isTensor()
                                                       : front.type()->isSubtypeOf(*type)) {
    taken = front;
  }
  if (taken) inputs.pop_front();
  return taken;
}

// Moves the entries of a dict at the front into `named`.
bool TakeNamed(Queue& inputs, std::map<std::string, IValue>& named) {
  if (!inputs.front().isGenericDict()) return false;
  for (const auto& entry : inputs.front().toGenericDict()) {
    named[entry.key().isString() ? entry.key().toStringRef() : Describe(entry.key())] =
        entry.value();
  }
  inputs.pop_front();
  return true;
}

std::string HowToWrite(const c10::TypePtr& type) {
  switch (type->kind()) {
    case c10::TypeKind::IntType:
      return "int:16000";
    case c10::TypeKind::FloatType:
      return "float:0.5";
    case c10::TypeKind::BoolType:
      return "bool:true";
    case c10::TypeKind::StringType:
      return "str:text";
    case c10::TypeKind::TensorType:
      return "a shape such as 8x512, or a file";
    case c10::TypeKind::OptionalType:
      return "none, or " + HowToWrite(type->containedType(0));
    default:
      return "its parts in a row, or a file from torch.save";
  }
}

absl::StatusOr<std::vector<IValue>> Bind(const c10::FunctionSchema& method, Queue inputs) {
  std::vector<IValue> bound;
  std::map<std::string, IValue> named;
  for (const c10::Argument& argument : c10::ArrayRef(method.arguments()).slice(1)) {
    std::optional<IValue> value;
    while (!inputs.empty() && !named.contains(argument.name())) {
      value = Take(argument.type(), inputs);
      if (value || (!TakeNamed(inputs, named) && !Spread(inputs))) break;
    }
    std::optional<IValue> given = inputs.empty() ? std::nullopt : std::optional(inputs.front());
    if (auto entry = named.extract(argument.name())) {
      given = entry.mapped();
      value = Convert(argument.type(), entry.mapped());
    }
    if (!value && !given) value = argument.default_value();
    if (!value) {
      return absl::InvalidArgumentError(absl::StrCat(
          "`", argument.name(), "` ",
          given ? absl::StrCat("takes ", argument.type()->annotation_str(), ", not ",
                               given->isTensor() ? "the tensor " : "", Describe(*given))
                : "has no input",
          ". Give --input ", HowToWrite(argument.type()), "."));
    }
    bound.push_back(*std::move(value));
  }
  if (!named.empty()) {
    return absl::InvalidArgumentError(
        absl::StrCat("No argument is left for the key '", named.begin()->first, "'. Take it out."));
  }
  if (!inputs.empty()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "There are too many inputs. Take out those from ", Describe(inputs.front()), " on."));
  }
  return bound;
}

}  // namespace

std::string SignatureText(const c10::FunctionSchema& method) {
  const auto write = [](std::string* out, const c10::Argument& argument) {
    std::ostringstream text;
    text << argument.type()->annotation_str();
    if (!argument.name().empty()) text << ' ' << argument.name();
    if (const auto& value = argument.default_value()) text << '=' << *value;
    absl::StrAppend(out, text.str());
  };
  return absl::StrCat(method.name(), "(",
                      absl::StrJoin(c10::ArrayRef(method.arguments()).slice(1), ", ", write),
                      ") -> ", absl::StrJoin(method.returns(), ", ", write));
}

absl::StatusOr<std::vector<IValue>> BindArguments(const c10::FunctionSchema& method,
                                                  std::vector<IValue> inputs) {
  absl::StatusOr<std::vector<IValue>> bound =
      Bind(method,
           Queue(std::make_move_iterator(inputs.begin()), std::make_move_iterator(inputs.end())));
  if (bound.ok()) return bound;
  return absl::InvalidArgumentError(
      absl::StrCat(bound.status().message(), "\n  signature: ", SignatureText(method)));
}

}  // namespace lowtide::core
