// Copies between devices: each is counted, and a test can break the link it takes.
#pragma once

#include "pinned.h"
#include "recording.h"

namespace sim {

struct Link {
  std::atomic<int64_t> moved{0};
  std::atomic<int64_t> copies{0};
  std::atomic<int64_t> side_stream_copies{0};
  std::atomic<bool> broken{false};
};

constexpr int kHost = kDeviceCount;  // The CPU is numbered after the last device.
inline Link links[kDeviceCount + 1][kDeviceCount + 1];

inline int endpoint(const Tensor& tensor) { return on_sim(tensor) ? tensor.device().index() : kHost; }

inline void count_copy(Link& link, int64_t nbytes, Stream stream) {
  link.moved += nbytes;
  ++link.copies;
  if (stream.id() != 0) ++link.side_stream_copies;
}

// Makes the host wait for a copy between two places if CUDA would, and refuses one that a graph cannot hold.
inline void check_crossing(const Tensor& source, const Tensor& target, bool non_blocking, Stream stream) {
  if (on_sim(source) && on_sim(target)) {
    for (Device device : {source.device(), target.device()})
      Captures::get().forbid("a copy between two devices", current_stream(device));
    return;
  }
  if (!non_blocking) host_waits_for(stream, on_sim(source) ? "copy to host" : "copy from host");
  if (is_capturing(stream) && !PinnedAllocator::get().owns((on_sim(source) ? target : source).storage().data()))
    Captures::get().forbid("a copy from or to pageable CPU memory", stream);
}

inline Tensor copy_from(const Tensor& source, const Tensor& target, bool non_blocking) {
  // CUDA queues a copy on the source's current stream, or on the target's if the source is the host.
  const Stream stream = current_stream((on_sim(source) ? source : target).device());
  const int64_t nbytes = target.nbytes();  // CUDA launches nothing for an empty tensor.
  Link* link = nbytes && source.device() != target.device() ? &links[endpoint(source)][endpoint(target)] : nullptr;
  if (link) check_crossing(source, target, non_blocking, stream);
  if (nbytes) ++counts::launches;
  auto count = [=] {
    if (link) count_copy(*link, nbytes, stream);
  };
  if (is_capturing(stream)) {
    record_copy(source, target, stream, count);
    return target;
  }
  HostViews views;
  Tensor written = views.to_host(target);
  written.copy_(views.to_host(source));
  count();
  if (link && link->broken) written.zero_();
  return target;
}

}  // namespace sim
