// Runs any operator with its CPU kernel, after the device check that CUDA would make.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>

#include "host_views.h"

namespace sim {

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

inline bool is_index_list(const c10::Argument& argument) {
  static const auto index_list = c10::ListType::ofOptionalTensors();
  return argument.name() == "indices" && *argument.type() == *index_list;
}

// CUDA accepts two kinds of CPU tensor beside its own: indices, and scalars that it only reads.
inline bool may_stay_on_cpu(const c10::Argument& argument, const Tensor& tensor) {
  if (is_index_list(argument)) return true;
  const bool written = argument.alias_info() && argument.alias_info()->isWrite();
  return tensor.dim() == 0 && !written;
}

// Whether CUDA would make the host wait: to return a Python value, to size the result, or to ready the indices.
inline bool waits_on_cuda(const c10::OperatorHandle& op, const c10::Stack& stack) {
  const c10::FunctionSchema& schema = op.schema();
  auto slot = stack.end() - schema.arguments().size();
  for (const c10::Argument& argument : schema.arguments()) {
    const c10::IValue& value = *slot++;
    if (argument.name() == "output_size" && schema.name() == "aten::repeat_interleave") return value.isNone();
    // Reading by index is not judged here: its generic kernel has already called nonzero, or copied the indices.
    if (is_index_list(argument) && schema.name() != "aten::index") {
      for (const auto& index : value.toOptionalTensorVector()) {
        if (!index || !index->defined()) continue;
        const bool mask = index->scalar_type() == c10::kBool || index->scalar_type() == c10::kByte;
        if (mask || index->is_cpu()) return true;
      }
    }
  }
  return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
}

inline void run_on_host(const c10::OperatorHandle& op, c10::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  if (waits_on_cuda(op, *stack)) HostWaits::get().add(schema.name());
  std::optional<Device> device;
  auto require_device = [&](Device found) {
    if (!device) device = found;
    TORCH_CHECK(*device == found, "Expected all tensors to be on the same device, but found at least two devices, ",
                *device, " and ", found, "! (", schema.name(), ")");
  };

  HostViews views;
  DispatchKey host_key = DispatchKey::CPU;
  auto slot = stack->end() - schema.arguments().size();
  for (const c10::Argument& argument : schema.arguments()) {
    c10::IValue& value = *slot++;
    if (value.isDevice() && value.toDevice().type() == kSim) {
      require_device(Device(kSim, index_of(value.toDevice())));
      value = Device(c10::kCPU);
      continue;
    }
    value = map_tensors(value, [&](const Tensor& tensor) {
      if (!tensor.defined()) return tensor;
      if (!(tensor.is_cpu() && may_stay_on_cpu(argument, tensor))) require_device(tensor.device());
      if (tensor.is_nested()) host_key = DispatchKey::NestedTensorCPU;
      return views.to_host(tensor);
    });
  }

  c10::DeviceGuard guard(device.value_or(Device(kSim, current_device)));
  {
    // Autograd has already seen this call, and CPU autocast has no say over a device's tensors.
    c10::impl::ExcludeDispatchKeyGuard below(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                             c10::autocast_dispatch_keyset);
    op.redispatchBoxed(DispatchKeySet(host_key), stack);
  }
  views.write_back_resizes();
  for (auto result = stack->end() - schema.returns().size(); result != stack->end(); ++result)
    *result = map_tensors(*result, [&](const Tensor& tensor) { return views.to_device(tensor); });
}

// For CPU kernels that touch only sizes and strides, and so can take device tensors as they are.
inline void run_on_metadata(const c10::OperatorHandle& op, c10::Stack* stack) {
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
}

}  // namespace sim
