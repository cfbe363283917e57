// A graph's life: capture, replay and reset, with the checks that torch.cuda.CUDAGraph and CUDA make.
#pragma once

#include "counts.h"
#include "order.h"

namespace sim {

// Runs kernels on copies of their memory, which `copies` keeps from one kernel to the next.
class CopiedViews final : public HostViews {
 public:
  using Copies = std::map<std::pair<const void*, size_t>, Storage>;

  explicit CopiedViews(Copies& copies) : HostViews(/*cpu_too=*/true), copies_(copies) {}

 private:
  Storage stand_in(const Storage& storage) override {
    Storage& copy = copies_[{storage.data(), storage.nbytes()}];
    if (!copy) copy = host_copy_of(storage);
    return copy;
  }

  Copies& copies_;
};

class Graph {
 public:
  ~Graph() { discard(); }

  void capture_begin(int64_t pool_id, ErrorMode mode) {
    TORCH_CHECK(!capture_, "this graph already owns a capture: make a new graph, or call reset() first");
    const Stream stream = current_stream(Device(kSim));
    auto capture = std::make_unique<Capture>(Capture{stream, mode, pool_named(pool_id, stream.device_index())});
    Captures::get().begin(*capture);
    capture->pool->reclaim_deferred();
    capture_ = std::move(capture);
  }

  void capture_end() {
    TORCH_CHECK(capture_ && !complete_, "capture_end() was called without capture_begin()");
    TORCH_CHECK(current_stream(Device(kSim)) == capture_->origin, "capture must end on the same stream it began on");
    Captures::get().end(*capture_);
    std::unique_ptr<Capture> capture = std::move(capture_);  // A failed one is dropped.
    TORCH_CHECK(capture->error.empty(), "operation failed due to a previous error during capture: ", capture->error);
    TORCH_CHECK(capture->mode == ErrorMode::kRelaxed || capture->thread == std::this_thread::get_id(),
                "capture must end on the same thread it began on");
    TORCH_CHECK(capture->is_joined(),
                "capturing stream has unjoined work: make it wait for every stream that has waited for it");
    racing_ = racing_nodes(capture->nodes);
    capture_ = std::move(capture);
    complete_ = true;
    era_ = Allocator::get().era();
    ++counts::captures;
  }

  void replay() {
    std::lock_guard lock(mutex_);  // CUDA runs the launches of one graph one after another.
    TORCH_CHECK(complete_, "replay() was called without a preceding successful capture");
    Captures::get().forbid("replaying a graph", current_stream(capture_->origin.device()));
    const auto memory = hold_memory();
    ++counts::replays;
    const std::vector<int> order = adversarial_order(capture_->nodes, racing_, turn_++);
    const std::map<int, at::Generator> generators = generators_for(order);
    for (int index : order) {
      const Kernel& kernel = *capture_->nodes[index].kernel;
      const auto found = generators.find(index);
      kernel.run(HostViews(/*cpu_too=*/true), found == generators.end() ? nullptr : &found->second);
      if (kernel.on_replay) kernel.on_replay();
    }
  }

  void reset() {
    std::lock_guard lock(mutex_);
    // CUDA's reset() would leave the stream capturing for good.
    TORCH_CHECK(complete_ || !capture_, "reset() does not end a capture: call capture_end() first, even if it raises");
    discard();
  }

  int64_t kernels() const {
    if (!complete_) return 0;
    int64_t count = 0;
    for (const Node& node : capture_->nodes) count += node.kernel != nullptr;
    return count;
  }

  int64_t depth() const {
    if (!complete_) return 0;
    std::vector<int> depths;
    for (const Node& node : capture_->nodes) {
      int before = 0;
      for (int earlier : node.after) before = std::max(before, depths[earlier]);
      depths.push_back(before + (node.kernel != nullptr));
    }
    return depths[capture_->tails.at(capture_->origin.id())];
  }

 private:
  void discard() {
    if (capture_) Captures::get().end(*capture_);
    // A graph that was written off is an earlier test's garbage, which may be collected at any time.
    if (complete_ && era_ == Allocator::get().era()) Captures::get().note_destroyed_graph();
    capture_.reset();
    complete_ = false;
    turn_ = 0;
  }

  static std::shared_ptr<Pool> pool_named(int64_t id, DeviceIndex device) {
    static std::mutex mutex;
    static std::map<std::pair<int64_t, DeviceIndex>, std::weak_ptr<Pool>> pools;
    std::lock_guard lock(mutex);
    const auto [entry, is_new] = pools.try_emplace({id, device});
    const auto pool = is_new ? std::make_shared<Pool>() : entry->second.lock();
    // CUDA's allocator fails an assertion here, unless the pool happens to have been emptied since.
    TORCH_CHECK(pool, "this memory pool has ended with the last graph that used it: take a new handle");
    entry->second = pool;
    return pool;
  }

  std::vector<std::shared_ptr<void>> hold_memory() const {
    std::vector<std::shared_ptr<void>> held;
    for (const Node& node : capture_->nodes) {
      if (!node.kernel) continue;
      for (const auto& [view, address, written] : node.kernel->operands()) {
        held.push_back(address.hold());
        TORCH_CHECK(held.back(), "the graph's ", node.kernel->name(), written ? " writes" : " reads",
                    " memory that has been freed (", view.dtype(), view.sizes(),
                    "). A graph holds addresses, not tensors: keep alive whatever it uses from outside its capture.");
      }
    }
    return held;
  }

  // On CUDA each random kernel knows its offset in the generator's sequence. How far a CPU kernel advances can depend
  // on its data, so if they run out of order, the state for each comes from a rehearsal in the recorded order.
  std::map<int, at::Generator> generators_for(const std::vector<int>& order) const {
    int last = -1;
    bool in_order = true;
    for (int index : order) {
      if (!capture_->nodes[index].kernel->draws()) continue;
      in_order &= index > last;
      last = std::max(last, index);
    }
    std::map<int, at::Generator> generators;
    CopiedViews::Copies copies;
    for (int index = 0; !in_order && index <= last; ++index) {
      const auto& kernel = capture_->nodes[index].kernel;
      if (!kernel) continue;
      if (kernel->draws()) generators[index] = copy_of_default_generator();
      kernel->run(CopiedViews(copies));
    }
    return generators;
  }

  std::mutex mutex_;
  std::unique_ptr<Capture> capture_;
  bool complete_ = false;
  int64_t era_ = 0;
  std::vector<int> racing_;
  size_t turn_ = 0;
};

}  // namespace sim
