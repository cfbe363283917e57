// Records an operator in place of running it. A dry run on scratch memory gives the shapes of its results.
#pragma once

#include "counts.h"
#include "kernel.h"

namespace sim {

inline void resize_storage(const Storage& storage, size_t size);

// The real values may be garbage until a replay, so a dry run never sees them.
class ScratchViews final : public HostViews {
 public:
  using HostViews::HostViews;

 private:
  Storage stand_in(const Storage& storage) override {
    Storage scratch = new_host_storage(storage.nbytes());
    if (scratch.nbytes()) std::memset(scratch.mutable_data(), 0, scratch.nbytes());
    return scratch;
  }
  void keep_result(const Storage&, const Storage&) override {}
  void keep_resized(const Storage& device, const Storage& host) override {
    if (host.nbytes() != device.nbytes()) resize_storage(device, host.nbytes());
  }
};

inline void fill_with_ones(const c10::OperatorHandle& op, const c10::Stack& arguments, ScratchViews& views) {
  static const auto fill = c10::Dispatcher::singleton().findSchemaOrThrow("aten::fill_", "Scalar");
  for (const Tensor& tensor : tensors_in(arguments)) {
    if (!on_sim(tensor) || !tensor.numel()) continue;
    c10::Stack stack{views.to_host(tensor), 1};
    if (op.schema().name() == "aten::repeat_interleave") {  // The repeats must add up to output_size.
      Tensor first = view_like(tensor, views.to_host(tensor).storage());
      first.unsafeGetTensorImpl()->set_sizes_contiguous({1});
      stack = {first, arguments.back()};
    }
    call_on_cpu(fill, &stack, nullptr);
  }
}

// Zeros are valid indices. Ones suit what zeros do not, such as divisors and probabilities.
inline c10::Stack dry_run(const c10::OperatorHandle& op, const c10::Stack& arguments, bool is_copy, bool ones) {
  ScratchViews views(/*cpu_too=*/is_copy);
  c10::Stack stack = shown(arguments, views);
  if (ones) fill_with_ones(op, arguments, views);
  const auto generator = may_draw(op) ? std::optional(at::detail::createCPUGenerator()) : std::nullopt;
  call_on_cpu(op, &stack, generator ? &*generator : nullptr);
  views.write_back_resizes();
  for (c10::IValue& result : stack)
    result = map_tensors(result, [&](const Tensor& tensor) { return views.to_device(tensor); });
  return stack;
}

inline c10::Stack unwritten_results(const c10::OperatorHandle& op, const c10::Stack& arguments, bool is_copy) {
  try {
    return dry_run(op, arguments, is_copy, /*ones=*/false);
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const std::exception&) {
    return dry_run(op, arguments, is_copy, /*ones=*/true);
  }
}

inline void record_copy(const Tensor& source, const Tensor& target, Stream stream, std::function<void()> on_replay) {
  static const auto copy = c10::Dispatcher::singleton().findSchemaOrThrow("aten::copy_", "");
  const c10::Stack arguments{target, source, false};
  auto kernel = std::make_shared<Kernel>(copy, arguments, unwritten_results(copy, arguments, true), true);
  kernel->on_replay = std::move(on_replay);
  if (target.numel()) Captures::get().add_kernel(stream, kernel);
}

// Resizing keeps the contents, which during a capture takes a recorded copy.
inline void resize_storage(const Storage& storage, size_t size) {
  const Stream stream = current_stream(storage.device());
  if (!is_capturing(stream)) return reallocate(storage, size, storage);
  c10::DeviceGuard guard(storage.device());
  Storage resized(Storage::use_byte_size_t(), size, &Allocator::get(), /*resizable=*/true);
  auto kept_bytes = [&](Storage of) {
    Tensor bytes = at::detail::make_tensor<c10::TensorImpl>(std::move(of), DispatchKeySet(DispatchKey::PrivateUse1),
                                                            caffe2::TypeMeta::Make<uint8_t>());
    bytes.unsafeGetTensorImpl()->set_sizes_contiguous({static_cast<int64_t>(std::min(size, storage.nbytes()))});
    return bytes;
  };
  record_copy(kept_bytes(storage), kept_bytes(resized), stream, nullptr);
  storage.set_data_ptr_noswap(std::move(resized.mutable_data_ptr()));
  storage.set_nbytes(size);
}

// Whether CUDA's kernel reads a value on the host, or copies one from it, though its schema and tags do not say so.
inline bool has_hidden_host_access(const c10::FunctionSchema& schema, const c10::Stack& arguments) {
  const std::string& name = schema.name();
  auto tensor_named = [&](const char* argument) {
    const auto index = schema.argumentIndexWithName(argument);
    return index && arguments[*index].isTensor() ? arguments[*index].toTensor() : Tensor();
  };
  if (name == "aten::masked_fill_" || name == "aten::index_fill_") return on_sim(tensor_named("value"));
  if (name == "aten::normal") return on_sim(tensor_named("std"));
  if (name == "aten::_index_put_impl_") return !on_sim(tensor_named("values"));
  return name == "aten::_linalg_eigh" || name == "aten::_linalg_svd" || name == "aten::linalg_eig" ||
         name == "aten::_linalg_check_errors";
}

inline void require_capturable(const c10::OperatorHandle& op, const c10::Stack& arguments, Stream stream) {
  const std::string& name = op.schema().name();
  if (has_hidden_host_access(op.schema(), arguments))
    Captures::get().forbid(name + ", which makes a CUDA host wait,", stream);
  for (const Tensor& tensor : tensors_in(arguments))
    if (tensor.is_nested()) Captures::get().forbid(name + " on a nested tensor", stream);
  for (const c10::IValue& value : arguments)
    if (value.isGenerator() && value.toGenerator() != at::detail::getDefaultCPUGenerator())
      Captures::get().forbid(name + " with a generator of its own", stream);
}

// Operators such as resize_ and set_ change only what a tensor says about its memory.
inline bool launches_kernel(const c10::OperatorHandle& op) { return !op.hasTag(at::Tag::inplace_view); }

inline void record_operator(const c10::OperatorHandle& op, c10::Stack* stack, Stream stream) {
  const auto first = stack->end() - op.schema().arguments().size();
  const c10::Stack arguments(first, stack->end());
  stack->erase(first, stack->end());
  require_capturable(op, arguments, stream);
  const c10::Stack results = unwritten_results(op, arguments, /*is_copy=*/false);
  if (launches_kernel(op)) Captures::get().add_kernel(stream, std::make_shared<Kernel>(op, arguments, results, false));
  stack->insert(stack->end(), results.begin(), results.end());
}

}  // namespace sim
