// The tensors among an operator's boxed arguments.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>

namespace sim {

using at::Tensor;

template <class Function>
c10::IValue map_tensors(const c10::IValue& value, Function function) {
  if (value.isTensor()) return function(value.toTensor());
  if (value.isTensorList()) {
    c10::List<Tensor> mapped;
    for (const Tensor& tensor : value.toTensorVector()) mapped.push_back(function(tensor));
    return mapped;
  }
  if (value.isOptionalTensorList()) {
    c10::List<std::optional<Tensor>> mapped;
    for (const auto& tensor : value.toOptionalTensorVector())
      mapped.push_back(tensor ? std::optional(function(*tensor)) : std::nullopt);
    return mapped;
  }
  return value;
}

// Skips undefined tensors.
template <class Function>
void for_each_tensor(const c10::IValue& value, Function function) {
  if (value.isTensor() && value.toTensor().defined()) function(value.toTensor());
  if (value.isList())
    for (const c10::IValue& item : value.toListRef()) for_each_tensor(item, function);
}

inline bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

}  // namespace sim
