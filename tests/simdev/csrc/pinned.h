// Pinned memory: ordinary host memory whose addresses are remembered, so that is_pinned() can answer.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <mutex>
#include <unordered_set>

namespace sim {

class PinnedAllocator final : public c10::Allocator {
 public:
  // Never destroyed: tensors can outlive static destructors when the process exits.
  static PinnedAllocator& get() {
    static auto* instance = new PinnedAllocator;
    return *instance;
  }

  c10::DataPtr allocate(size_t size) override {
    void* data = c10::alloc_cpu(size);
    std::lock_guard lock(mutex_);
    if (data) blocks_.insert(data);
    return {data, data, &release, c10::Device(c10::kCPU)};
  }

  // torch asks about the start of a tensor's storage, so views need no search by range.
  bool owns(const void* data) {
    std::lock_guard lock(mutex_);
    return blocks_.contains(data);
  }

  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }

 private:
  static void release(void* data) {
    std::lock_guard lock(get().mutex_);
    get().blocks_.erase(data);
    c10::free_cpu(data);
  }

  std::mutex mutex_;
  std::unordered_set<const void*> blocks_;
};

}  // namespace sim
