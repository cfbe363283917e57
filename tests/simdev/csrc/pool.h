// A graph's private memory. As in CUDA's caching allocator, a freed block serves the next request on the same stream
// at once, whatever other streams still do with it.
#pragma once

#include <c10/core/Allocator.h>

#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "device.h"

namespace sim {

constexpr size_t kAlignment = 64;

inline size_t aligned(size_t size) { return (size + kAlignment - 1) / kAlignment * kAlignment; }

// Graphs own the pool. A segment of device memory lasts as long as the pool, or as a tensor that lies in it.
class Pool : public std::enable_shared_from_this<Pool> {
 public:
  struct Span {
    std::shared_ptr<c10::DataPtr> segment;
    char* data;
    size_t size;
    c10::StreamId stream;
  };

  struct Block {
    Span span;
    std::weak_ptr<Pool> pool;
    std::atomic<bool> used_on_other_streams{false};
  };

  // Null for memory that is in no pool.
  static Block* block_of(const c10::DataPtr& pointer) { return pointer.cast_context<Block>(&release); }

  template <class Allocate>
  c10::DataPtr allocate(size_t nbytes, Stream stream, Allocate allocate_segment) {
    const size_t size = aligned(nbytes);
    std::lock_guard lock(mutex_);
    Span* best = nullptr;
    for (auto& [data, span] : free_)
      if (span.stream == stream.id() && span.size >= size && (!best || span.size < best->size)) best = &span;
    Span span;
    if (best) {
      span = *best;
      free_.erase(span.data);
      if (span.size > size) free_[span.data + size] = {span.segment, span.data + size, span.size - size, span.stream};
      span.size = size;
    } else {
      auto segment = std::make_shared<c10::DataPtr>(allocate_segment(size));
      std::memset(segment->get(), 0xff, size);  // NaN in every floating type, and -1 in integers.
      span = {segment, static_cast<char*>(segment->get()), size, stream.id()};
    }
    return {span.data, new Block{span, weak_from_this()}, &release, stream.device()};
  }

  // CUDA cannot ask during a capture whether other streams are done with a block, so it waits for the next capture.
  void reclaim_deferred() {
    std::lock_guard lock(mutex_);
    for (const Span& span : deferred_) add_free(span);
    deferred_.clear();
  }

 private:
  static void release(void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    const auto pool = block->pool.lock();
    if (!pool) return;
    std::lock_guard lock(pool->mutex_);
    if (block->used_on_other_streams)
      pool->deferred_.push_back(block->span);
    else
      pool->add_free(block->span);
  }

  void add_free(const Span& span) {
    const auto added = free_.emplace(span.data, span).first;
    merge_with_next(added);
    if (added != free_.begin()) merge_with_next(std::prev(added));
  }

  void merge_with_next(std::map<char*, Span>::iterator entry) {
    Span& span = entry->second;
    const auto next = free_.find(span.data + span.size);
    if (next == free_.end() || next->second.segment != span.segment) return;
    span.size += next->second.size;
    free_.erase(next);
  }

  std::mutex mutex_;
  std::map<char*, Span> free_;
  std::vector<Span> deferred_;
};

inline void note_stream_use(const c10::DataPtr& pointer, Stream stream) {
  Pool::Block* block = Pool::block_of(pointer);
  if (block && block->span.stream != stream.id()) block->used_on_other_streams = true;
}

}  // namespace sim
