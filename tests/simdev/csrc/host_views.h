// Shows device tensors to a CPU kernel without copying them, and brings its results back.
#pragma once

#include <ATen/NestedTensorImpl.h>
#include <ATen/core/Tensor.h>

#include <vector>

#include "memory.h"

namespace sim {

using at::Tensor;
using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::Storage;

inline bool on_sim(const Tensor& tensor) { return tensor.defined() && tensor.device().type() == kSim; }

inline void copy_geometry(const Tensor& from, const Tensor& to) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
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
  return view;
}

// Lives for one operator call. Tensors that are identical, or share a storage, on one side do so on the other:
// kernels check for overlap, and an in-place operator must return the very tensor it was given.
class HostViews {
 public:
  Tensor to_host(const Tensor& tensor) {
    if (!on_sim(tensor)) return tensor;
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
    for (const auto& [device, host] : storages_)
      if (host.data() != device.data()) reallocate(device, host.nbytes(), host);
    for (const auto& [device, host] : tensors_)
      if (!device.is_nested() && !same_geometry(device, host)) copy_geometry(host, device);
  }

 private:
  template <class T>
  struct Twins {
    T device;
    T host;
  };

  static bool same_geometry(const Tensor& a, const Tensor& b) {
    return a.sizes() == b.sizes() && a.strides() == b.strides() && a.storage_offset() == b.storage_offset();
  }

  Storage host_storage(const Storage& storage) {
    for (const auto& [device, host] : storages_)
      if (device.is_alias_of(storage)) return host;
    c10::DataPtr borrowed(const_cast<void*>(storage.data()), Device(c10::kCPU));
    Storage host(Storage::use_byte_size_t(), storage.nbytes(), std::move(borrowed), c10::GetAllocator(c10::kCPU),
                 /*resizable=*/true);
    storages_.push_back({storage, host});
    return host;
  }

  Storage device_storage(const Storage& storage) {
    for (const auto& [device, host] : storages_)
      if (host.is_alias_of(storage)) return device;
    Storage device(Storage::use_byte_size_t(), storage.nbytes(), &Allocator::get(), /*resizable=*/true);
    if (storage.nbytes()) std::memcpy(device.mutable_data(), storage.data(), storage.nbytes());
    storages_.push_back({device, storage});
    return device;
  }

  std::vector<Twins<Storage>> storages_;
  std::vector<Twins<Tensor>> tensors_;
};

}  // namespace sim
