// Which streams are capturing, what each recorded kernel comes after, and what CUDA forbids meanwhile.
#pragma once

#include <string>
#include <thread>

#include "pool.h"
#include "waits.h"

namespace sim {

class Kernel;

// A kernel, or else a point at which a stream begins to capture or waits for another.
struct Node {
  c10::StreamId stream;
  std::vector<int> after;  // Earlier nodes, by position.
  std::shared_ptr<const Kernel> kernel;
  bool must_be_joined;
};

enum class ErrorMode { kGlobal, kThreadLocal, kRelaxed };

struct Capture {
  Stream origin;
  ErrorMode mode;
  std::shared_ptr<Pool> pool;
  std::thread::id thread = std::this_thread::get_id();
  int64_t id = 0;
  std::vector<Node> nodes;
  std::map<c10::StreamId, int> tails;  // The last node of each stream that takes part.
  std::string error;                   // What invalidated it.

  void append(Node node) {
    const auto [tail, is_first] = tails.try_emplace(node.stream);
    if (is_first)
      node.must_be_joined = true;
    else
      node.after.push_back(tail->second);
    tail->second = nodes.size();
    nodes.push_back(std::move(node));
  }

  // Whether CUDA refuses this thread the calls that it deems unsafe, whatever stream they concern.
  bool restricts_this_thread() const {
    return mode == ErrorMode::kGlobal || (mode == ErrorMode::kThreadLocal && thread == std::this_thread::get_id());
  }

  bool is_joined() const {
    std::vector<char> reached(nodes.size());
    reached[tails.at(origin.id())] = true;
    for (int index = nodes.size() - 1; index >= 0; --index) {
      if (reached[index])
        for (int earlier : nodes[index].after) reached[earlier] = true;
      else if (nodes[index].must_be_joined)
        return false;
    }
    return true;
  }
};

// Where an event was last recorded. Outside a capture it has always happened already.
struct Event {
  int64_t capture = 0;
  int node = 0;
};

// The captures under way. Nothing under its lock may touch a tensor, since that can take Python's lock.
class Captures {
 public:
  // Never destroyed: an event may still be recorded while the process exits.
  static Captures& get() {
    static auto* instance = new Captures;
    return *instance;
  }

  void begin(Capture& capture) {
    std::lock_guard lock(mutex_);
    TORCH_CHECK(capture.origin.id() != 0, "graphs must be captured on a non-default stream");
    TORCH_CHECK(!find(capture.origin), "the current stream is already capturing");
    for (const Capture* other : active_)
      TORCH_CHECK(other->pool != capture.pool, "another capture is already recording to this memory pool");
    capture.id = ++last_id_;
    capture.append({capture.origin.id()});
    active_.push_back(&capture);
    any_ = true;
  }

  void end(Capture& capture) {
    std::lock_guard lock(mutex_);
    std::erase(active_, &capture);
    any_ = !active_.empty();
  }

  // Zero if the stream is not capturing.
  int64_t id_of(Stream stream) {
    if (!any_) return 0;
    std::lock_guard lock(mutex_);
    const Capture* capture = find(stream);
    return capture ? capture->id : 0;
  }

  std::shared_ptr<Pool> pool_of(Stream stream) {
    if (!any_) return nullptr;
    std::lock_guard lock(mutex_);
    const Capture* capture = find(stream);
    return capture ? capture->pool : nullptr;
  }

  void add_kernel(Stream stream, const std::shared_ptr<const Kernel>& kernel) {
    std::lock_guard lock(mutex_);
    Capture* capture = find(stream);
    TORCH_CHECK(capture, "the capture ended while another thread was launching a kernel in it");
    require_valid(*capture);
    capture->append({stream.id(), {}, kernel, /*must_be_joined=*/true});
  }

  void record(Event& event, Stream stream) {
    std::lock_guard lock(mutex_);
    const Capture* capture = find(stream);
    if (capture) require_valid(*capture);
    event = capture ? Event{capture->id, capture->tails.at(stream.id())} : Event{};
  }

  void wait(const Event& event, Stream stream) {
    std::lock_guard lock(mutex_);
    Capture *own = find(stream), *source = find(event);
    if (own && own != source) fail({own, source}, "waiting for an event that was recorded outside the capture");
    if (!event.capture) return;
    TORCH_CHECK(source, "cannot wait for an event that was recorded in a capture that has ended");
    require_valid(*source);
    if (stream.id() == 0) fail({source}, "making the default stream wait for a capturing stream");
    // CUDA itself allows it, but torch gives a graph a pool on one device only.
    if (stream.device() != source->origin.device()) fail({source}, "making a stream of another device wait");
    source->append({stream.id(), {event.node}});
  }

  // Raises and invalidates the capture, if the stream is in one.
  void forbid(const std::string& what, Stream stream) {
    if (!any_) return;
    std::lock_guard lock(mutex_);
    if (Capture* capture = find(stream)) fail({capture}, what);
  }

  // The next three are for a host that waits for something, or asks whether it is done.
  void check_host_access(const std::string& what, Stream stream) {
    if (!any_) return;
    std::lock_guard lock(mutex_);
    if (Capture* capture = find(stream)) fail({capture}, what);
    check_error_modes(what);
  }

  void check_host_access(const std::string& what, const Event& event) {
    std::lock_guard lock(mutex_);
    if (event.capture) fail({find(event)}, what + ", for an event that was recorded in a capture,");
    check_error_modes(what);
  }

  void check_host_access(const std::string& what, DeviceIndex device) {
    std::lock_guard lock(mutex_);
    for (Capture* capture : active_)
      if (capture->origin.device_index() == device) fail({capture}, what);
    check_error_modes(what);
  }

  // CUDA's destructor only warns, and the capture fails later.
  void note_destroyed_graph() {
    std::lock_guard lock(mutex_);
    for (Capture* capture : active_)
      if (capture->restricts_this_thread() && capture->error.empty())
        capture->error = "another graph was reset or destroyed, perhaps by the garbage collector";
  }

 private:
  Capture* find(Stream stream) const {
    for (Capture* capture : active_)
      if (capture->origin.device() == stream.device() && capture->tails.contains(stream.id())) return capture;
    return nullptr;
  }

  Capture* find(const Event& event) const {
    for (Capture* capture : active_)
      if (capture->id == event.capture) return capture;
    return nullptr;
  }

  void check_error_modes(const std::string& what) const {
    for (Capture* capture : active_)
      if (capture->restricts_this_thread())
        fail({capture}, what + ", even on another stream or thread under this capture_error_mode,");
  }

  static void require_valid(const Capture& capture) {
    TORCH_CHECK(capture.error.empty(), "operation failed due to a previous error during capture: ", capture.error);
  }

  static void fail(std::initializer_list<Capture*> captures, const std::string& what) {
    const std::string error = what + " is not permitted when a stream is capturing";
    for (Capture* capture : captures)
      if (capture && capture->error.empty()) capture->error = error;
    TORCH_CHECK(false, error);
  }

  std::mutex mutex_;
  std::vector<Capture*> active_;
  std::atomic<bool> any_{false};  // Spares ordinary kernels the lock.
  int64_t last_id_ = 0;
};

inline bool is_capturing(Stream stream) { return Captures::get().id_of(stream) != 0; }

// `target` is a stream, an event or a device's index.
template <class Target>
void host_waits_for(const Target& target, const std::string& cause) {
  Captures::get().check_host_access(cause, target);
  HostWaits::get().add(cause);
}

}  // namespace sim
