// A recorded kernel: an operator with the addresses, shapes and scalars that it was given. It keeps no tensor alive.
#pragma once

#include "host_views.h"
#include "randomness.h"

namespace sim {

// The memory that a storage had when it was recorded.
class Address {
 public:
  explicit Address(const Storage& storage) : data_(storage.data()), serial_(Allocator::serial_of(storage.data_ptr())) {
    if (const Pool::Block* block = Pool::block_of(storage.data_ptr()))
      segment_ = block->span.segment;
    else
      storage_ = storage.getWeakStorageImpl();
  }

  // Keeps the memory for as long as the result lives. Null if it has been freed.
  std::shared_ptr<void> hold() const {
    if (!storage_) return segment_.lock();
    auto storage = storage_->lock();
    if (!storage || storage->data() != data_ || Allocator::serial_of(storage->data_ptr()) != serial_) return nullptr;
    return std::make_shared<Storage>(std::move(storage));
  }

 private:
  const void* data_;
  int64_t serial_;
  std::weak_ptr<c10::DataPtr> segment_;
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> storage_;
};

// A tensor that a kernel reads or writes, as a view that owns nothing.
struct Operand {
  Tensor view;
  Address address;
  bool written;
};

// Operators from outside aten are seldom tagged.
inline bool may_draw(const c10::OperatorHandle& op) {
  return op.hasTag(at::Tag::nondeterministic_seeded) || !op.schema().name().starts_with("aten::");
}

// Runs the CPU's kernel out of sight of autograd, autocast and Python's modes. With no generator it uses the default.
inline void call_on_cpu(const c10::OperatorHandle& op, c10::Stack* stack, const at::Generator* generator) {
  c10::impl::ForceDispatchKeyGuard plain(
      DispatchKeySet(DispatchKey::BackendSelect),
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset | c10::python_ks);
  if (generator)
    call_with_generator(op, stack, *generator);
  else
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
}

inline c10::Stack shown(const c10::Stack& stack, HostViews& views) {
  c10::Stack result;
  for (const c10::IValue& value : stack)
    result.push_back(map_tensors(value, [&](const Tensor& tensor) { return views.to_host(tensor); }));
  return result;
}

inline std::vector<Tensor> tensors_in(const c10::Stack& stack) {
  std::vector<Tensor> tensors;
  for (const c10::IValue& value : stack)
    for_each_tensor(value, [&](const Tensor& tensor) { tensors.push_back(tensor); });
  return tensors;
}

class Kernel {
 public:
  // A copy's CPU tensor is pinned and goes by address. Those of other operators are scalars, which go by value.
  Kernel(const c10::OperatorHandle& op, const c10::Stack& arguments, const c10::Stack& results, bool is_copy)
      : op_(op), draws_(may_draw(op)) {
    HostViews views(/*cpu_too=*/is_copy);
    auto keep = [&](const Tensor& tensor, bool written) {
      if (!tensor.defined()) return tensor;
      if (tensor.is_cpu() && !is_copy) return view_like(tensor, host_copy_of(tensor.storage()));
      Tensor view = views.to_host(tensor);
      if (tensor.numel()) operands_.push_back({view, Address(tensor.storage()), written});
      return view;
    };
    auto value = arguments.begin();
    for (const c10::Argument& argument : op.schema().arguments()) {
      // Batch norm's schema does not admit that it writes its statistics.
      const bool written = is_written(argument) || argument.name().starts_with("running_");
      arguments_.push_back(map_tensors(*value++, [&](const Tensor& tensor) { return keep(tensor, written); }));
    }
    for (const Tensor& result : tensors_in(results)) results_.push_back(keep(result, /*written=*/true));
  }

  const std::string& name() const { return op_.schema().name(); }
  bool draws() const { return draws_; }
  const std::vector<Operand>& operands() const { return operands_; }

  // `views` says what memory stands for the recorded addresses.
  void run(HostViews&& views, const at::Generator* generator = nullptr) const {
    c10::Stack stack = shown(arguments_, views);
    call_on_cpu(op_, &stack, generator);
    const std::vector<Tensor> results = tensors_in(stack);
    TORCH_CHECK(results.size() == results_.size(), name(), " returned other tensors than when it was captured");
    for (size_t index = 0; index < results.size(); ++index) store(results[index], views.to_host(results_[index]));
  }

  std::function<void()> on_replay;

 private:
  // The CPU's kernel has put a new result in memory of its own.
  void store(const Tensor& result, const Tensor& target) const {
    const Storage &from = result.storage(), &to = target.storage();
    if (from.is_alias_of(to)) return;
    TORCH_CHECK(result.dtype() == target.dtype() && same_geometry(result, target) && from.nbytes() == to.nbytes(),
                name(), " returned another shape or dtype than when it was captured");
    if (to.nbytes()) std::memcpy(to.mutable_data(), from.data(), to.nbytes());
  }

  c10::OperatorHandle op_;
  bool draws_;
  c10::Stack arguments_;
  std::vector<Tensor> results_;
  std::vector<Operand> operands_;
};

}  // namespace sim
