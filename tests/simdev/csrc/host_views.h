// Shows device tensors to a CPU kernel without copying them, and brings its results back.
#pragma once

#include <ATen/NestedTensorImpl.h>

#include <vector>

#include "arguments.h"
#include "memory.h"

namespace sim {

using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::Storage;

inline bool on_sim(const Tensor& tensor) { return tensor.defined() && tensor.device().type() == kSim; }

inline void copy_geometry(const Tensor& from, const Tensor& to) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
}

inline bool same_geometry(const Tensor& a, const Tensor& b) {
  return a.sizes() == b.sizes() && a.strides() == b.strides() && a.storage_offset() == b.storage_offset();
}

inline Storage new_host_storage(size_t nbytes) {
  return Storage(Storage::use_byte_size_t(), nbytes, c10::GetAllocator(c10::kCPU), /*resizable=*/true);
}

inline Storage host_copy_of(const Storage& storage) {
  Storage copy = new_host_storage(storage.nbytes());
  if (copy.nbytes()) std::memcpy(copy.mutable_data(), storage.data(), copy.nbytes());
  return copy;
}

// A tensor that reads `storage` as `model` reads its own.
inline Tensor view_like(const Tensor& model, Storage storage) {
  const bool host = storage.device().is_cpu();
  if (model.is_nested()) {  // nn.TransformerEncoder nests a padded batch for inference.
    const auto* nested = at::native::get_nested_tensor_impl(model);
    DispatchKeySet keys(host ? DispatchKey::NestedTensorCPU : DispatchKey::NestedTensorPrivateUse1);
    return at::detail::make_tensor<at::native::NestedTensorImpl>(
        std::move(storage), keys, model.dtype(), nested->get_nested_sizes(), nested->get_nested_strides(),
        nested->get_storage_offsets());
  }
  DispatchKeySet keys(host ? DispatchKey::CPU : DispatchKey::PrivateUse1);
  Tensor view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, model.dtype());
  copy_geometry(model, view);
  view._set_conj(model.is_conj());
  view._set_neg(model.is_neg());
  if (model.unsafeGetTensorImpl()->is_wrapped_number()) view.unsafeGetTensorImpl()->set_wrapped_number(true);
  return view;
}

// Lives for one operator call. Tensors that are identical, or share a storage, on one side do so on the other:
// kernels check for overlap, and an in-place operator must return the very tensor it was given.
class HostViews {
 public:
  explicit HostViews(bool cpu_too = false) : cpu_too_(cpu_too) {}

  Tensor to_host(const Tensor& tensor) {
    if (!(cpu_too_ ? tensor.defined() : on_sim(tensor))) return tensor;
    for (const auto& [device, host] : tensors_)
      if (device.is_same(tensor)) return host;
    tensors_.push_back({tensor, view_like(tensor, host_storage(tensor.storage()))});
    return tensors_.back().host;
  }

  // A result in new memory is copied to the current device, so that it is counted there.
  Tensor to_device(const Tensor& tensor) {
    if (!tensor.defined() || !tensor.is_cpu()) return tensor;
    for (const auto& [device, host] : tensors_)
      if (host.is_same(tensor)) return device;
    return view_like(tensor, device_storage(tensor.storage()));
  }

  // A kernel may resize its out= arguments, which changes only their host views.
  void write_back_resizes() {
    for (const auto& [device, host] : storages_) keep_resized(device, host);
    for (const auto& [device, host] : tensors_)
      if (!device.is_nested() && !same_geometry(device, host)) copy_geometry(host, device);
  }

 private:
  template <class T>
  struct Twins {
    T device;
    T host;
  };

  // The memory that the kernel is given for a storage, and what becomes of the memory that it allocates.
  virtual Storage stand_in(const Storage& storage) {
    c10::DataPtr borrowed(const_cast<void*>(storage.data()), Device(c10::kCPU));
    return Storage(Storage::use_byte_size_t(), storage.nbytes(), std::move(borrowed), c10::GetAllocator(c10::kCPU),
                   /*resizable=*/true);
  }
  virtual void keep_result(const Storage& device, const Storage& host) {
    if (host.nbytes()) std::memcpy(device.mutable_data(), host.data(), host.nbytes());
  }
  virtual void keep_resized(const Storage& device, const Storage& host) {
    if (host.data() != device.data()) reallocate(device, host.nbytes(), host);
  }

  Storage host_storage(const Storage& storage) {
    for (const auto& [device, host] : storages_)
      if (device.is_alias_of(storage)) return host;
    storages_.push_back({storage, stand_in(storage)});
    return storages_.back().host;
  }

  Storage device_storage(const Storage& storage) {
    for (const auto& [device, host] : storages_)
      if (host.is_alias_of(storage)) return device;
    Storage device(Storage::use_byte_size_t(), storage.nbytes(), &Allocator::get(), /*resizable=*/true);
    keep_result(device, storage);
    storages_.push_back({device, storage});
    return device;
  }

  bool cpu_too_;
  std::vector<Twins<Storage>> storages_;
  std::vector<Twins<Tensor>> tensors_;
};

}  // namespace sim
