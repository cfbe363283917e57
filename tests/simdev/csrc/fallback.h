// Runs any operator with its CPU kernel, after the device check that CUDA would make.
#pragma once

#include "recording.h"

namespace sim {

inline bool is_index_list(const c10::Argument& argument) {
  static const auto index_list = c10::ListType::ofOptionalTensors();
  return argument.name() == "indices" && *argument.type() == *index_list;
}

// CUDA accepts two kinds of CPU tensor beside its own: indices, and scalars that it only reads.
inline bool may_stay_on_cpu(const c10::Argument& argument, const Tensor& tensor) {
  if (is_index_list(argument)) return true;
  return tensor.dim() == 0 && !is_written(argument);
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

// Checks that the arguments are on one device, and returns it. Those that name it come to name the CPU.
inline Device take_device(const c10::FunctionSchema& schema, c10::Stack* stack) {
  std::optional<Device> device;
  auto require_device = [&](Device found) {
    if (!device) device = found;
    TORCH_CHECK(*device == found, "Expected all tensors to be on the same device, but found at least two devices, ",
                *device, " and ", found, "! (", schema.name(), ")");
  };
  auto slot = stack->end() - schema.arguments().size();
  for (const c10::Argument& argument : schema.arguments()) {
    c10::IValue& value = *slot++;
    if (value.isDevice() && value.toDevice().type() == kSim) {
      require_device(Device(kSim, index_of(value.toDevice())));
      value = Device(c10::kCPU);
    }
    for_each_tensor(value, [&](const Tensor& tensor) {
      if (!(tensor.is_cpu() && may_stay_on_cpu(argument, tensor))) require_device(tensor.device());
    });
  }
  return device.value_or(Device(kSim, current_device));
}

inline void run_on_host(const c10::OperatorHandle& op, c10::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const Device device = take_device(schema, stack);
  const Stream stream = current_stream(device);
  c10::DeviceGuard guard(device);
  if (waits_on_cuda(op, *stack)) host_waits_for(stream, schema.name());
  if (launches_kernel(op)) ++counts::launches;
  if (is_capturing(stream)) return record_operator(op, stack, stream);

  HostViews views;
  DispatchKey host_key = DispatchKey::CPU;
  for (auto value = stack->end() - schema.arguments().size(); value != stack->end(); ++value) {
    *value = map_tensors(*value, [&](const Tensor& tensor) {
      if (tensor.defined() && tensor.is_nested()) host_key = DispatchKey::NestedTensorCPU;
      return views.to_host(tensor);
    });
  }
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

// CUDA copies whole lists with one kernel if they are on one device, each of one dtype, dense and laid out alike.
inline void copy_lists(const c10::OperatorHandle& op, c10::Stack* stack) {
  const auto targets = stack->end()[-3].toTensorVector(), sources = stack->end()[-2].toTensorVector();
  TORCH_CHECK(!targets.empty() && targets.size() == sources.size(),
              "Tensor lists must have the same number of tensors, and at least one, got ", targets.size(), " and ",
              sources.size());
  bool at_once = true;
  for (size_t index = 0; index < targets.size(); ++index) {
    const Tensor &target = targets[index], &source = sources[index];
    at_once = at_once && target.device() == targets[0].device() && source.device() == target.device() &&
              target.dtype() == targets[0].dtype() && source.dtype() == sources[0].dtype() &&
              target.sizes() == source.sizes() && target.strides() == source.strides() &&
              target.is_non_overlapping_and_dense();
  }
  if (!at_once) return op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);  // A loop over copy_.
  run_on_host(op, stack);
  for (const Tensor& target : targets) target.unsafeGetTensorImpl()->bump_version();
}

// For CPU kernels that touch only sizes and strides, and so can take device tensors as they are.
inline void run_on_metadata(const c10::OperatorHandle& op, c10::Stack* stack) {
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
}

}  // namespace sim
