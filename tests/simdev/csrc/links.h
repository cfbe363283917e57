// Copies between devices: each is counted, and a test can break the link it takes.
#pragma once

#include "host_views.h"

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

inline void count_copy(int source, int target, int64_t nbytes, bool non_blocking) {
  if (nbytes == 0) return;  // CUDA launches nothing for an empty tensor.
  Link& link = links[source][target];
  link.moved += nbytes;
  ++link.copies;
  // CUDA queues a copy on the source's current stream, or on the target's if the source is the host.
  if (current_streams[source == kHost ? target : source] != 0) ++link.side_stream_copies;
  if (non_blocking) return;
  if (source == kHost) HostWaits::get().add("copy from host");
  if (target == kHost) HostWaits::get().add("copy to host");
}

inline Tensor copy_from(const Tensor& source, const Tensor& target, bool non_blocking) {
  HostViews views;
  Tensor written = views.to_host(target);
  written.copy_(views.to_host(source));
  if (source.device() != target.device()) {
    count_copy(endpoint(source), endpoint(target), target.nbytes(), non_blocking);
    if (links[endpoint(source)][endpoint(target)].broken) written.zero_();
  }
  return target;
}

}  // namespace sim
