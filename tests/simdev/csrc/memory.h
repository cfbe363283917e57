// Device memory: host memory, counted against the device that asked for it.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/Storage.h>
#include <c10/core/impl/alloc_cpu.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <utility>

#include "capture.h"

namespace sim {

// Finite, because get_memory_info has to report some total.
constexpr int64_t kDefaultCapacity = int64_t{1} << 40;

class Allocator final : public c10::DeviceAllocator {
 public:
  // Never destroyed: tensors can outlive static destructors when the process exits.
  static Allocator& get() {
    static auto* instance = new Allocator;
    return *instance;
  }

  c10::DataPtr allocate(size_t size) override {
    const Stream stream = current_stream(Device(kSim));
    const auto pool = size ? Captures::get().pool_of(stream) : nullptr;
    if (!pool) return allocate_block(size, size);
    return pool->allocate(size, stream, [&](size_t padded) { return allocate_block(size, padded); });
  }

  // Tells a block from a later one at the same address. Zero for memory that did not come straight from here.
  static int64_t serial_of(const c10::DataPtr& pointer) {
    const Block* block = pointer.cast_context<Block>(&release);
    return block ? block->serial : 0;
  }

  int64_t exchange_capacity(DeviceIndex device, int64_t nbytes) {
    std::lock_guard lock(mutex_);
    return std::exchange(usage_.at(device).capacity, nbytes);
  }

  // Blocks that exist now stay valid, but count no longer.
  void write_off() {
    std::lock_guard lock(mutex_);
    ++era_;
    for (Usage& usage : usage_) usage.live = usage.peak = 0;
  }

  // How many times that has happened.
  int64_t era() {
    std::lock_guard lock(mutex_);
    return era_;
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex device) override {
    std::lock_guard lock(mutex_);
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = usage_.at(device).live;  // Entry 0 is the total over all pools.
    stats.allocated_bytes[0].peak = usage_.at(device).peak;
    stats.reserved_bytes = stats.allocated_bytes;
    return stats;
  }

  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex device) override {
    std::lock_guard lock(mutex_);
    return {usage_.at(device).available(), usage_.at(device).capacity};
  }

  void resetPeakStats(DeviceIndex device) override {
    std::lock_guard lock(mutex_);
    usage_.at(device).peak = usage_.at(device).live;
  }

  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
  bool initialized() override { return true; }

  void recordStream(const c10::DataPtr& data, Stream stream) override { note_stream_use(data, stream); }

  // Outside a graph's pool, a freed block goes straight back to the host, so there is no cache to manage.
  void emptyCache(c10::MempoolId_t) override {}
  void resetAccumulatedStats(DeviceIndex) override {}

 private:
  struct Usage {
    int64_t live = 0;
    int64_t peak = 0;
    int64_t capacity = kDefaultCapacity;

    // A test may set the capacity below what is already live.
    int64_t available() const { return std::max<int64_t>(capacity - live, 0); }
  };

  struct Block {
    void* data;
    int64_t nbytes;
    DeviceIndex device;
    int64_t era;
    int64_t serial;
  };

  // Padding is not counted, so that the counts are sums of tensors' sizes.
  c10::DataPtr allocate_block(int64_t nbytes, size_t padded) {
    std::lock_guard lock(mutex_);
    Usage& usage = usage_[current_device];
    TORCH_CHECK_WITH(OutOfMemoryError, nbytes == 0 || nbytes <= usage.available(), "sim:", int{current_device},
                     " out of memory. Tried to allocate ", nbytes, " bytes with ", usage.live, " of ",
                     usage.capacity, " in use.");
    auto* block = new Block{c10::alloc_cpu(padded), nbytes, current_device, era_, ++last_serial_};
    usage.live += nbytes;
    usage.peak = std::max(usage.peak, usage.live);
    return {block->data, block, &release, Device(kSim, current_device)};
  }

  static void release(void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    c10::free_cpu(block->data);
    std::lock_guard lock(get().mutex_);
    if (block->era == get().era_) get().usage_[block->device].live -= block->nbytes;
  }

  std::mutex mutex_;  // Backward runs a thread for each device.
  std::array<Usage, kDeviceCount> usage_;
  int64_t era_ = 0;
  int64_t last_serial_ = 0;
};

// Give `storage` a new block of `size` bytes on its own device, starting with as much of `contents` as fits.
inline void reallocate(const c10::Storage& storage, size_t size, const c10::Storage& contents) {
  c10::DeviceGuard guard(storage.device());
  c10::DataPtr block = Allocator::get().allocate(size);
  if (size_t kept = std::min(size, contents.nbytes())) std::memcpy(block.get(), contents.data(), kept);
  storage.set_data_ptr_noswap(std::move(block));
  storage.set_nbytes(size);
}

}  // namespace sim
