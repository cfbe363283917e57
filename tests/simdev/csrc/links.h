// Copies between devices: each is counted, and a test can break the link it takes.
#pragma once

#include "host_views.h"

namespace sim {

struct Link {
  std::atomic<int64_t> moved{0};
  std::atomic<bool> broken{false};
};

constexpr int kHost = kDeviceCount;  // The CPU is numbered after the last device.
inline Link links[kDeviceCount + 1][kDeviceCount + 1];

inline int endpoint(const Tensor& tensor) { return on_sim(tensor) ? tensor.device().index() : kHost; }

inline Tensor copy_from(const Tensor& source, const Tensor& target, bool /*non_blocking*/) {
  HostViews views;
  Tensor written = views.to_host(target);
  written.copy_(views.to_host(source));
  if (source.device() != target.device()) {
    Link& link = links[endpoint(source)][endpoint(target)];
    link.moved += target.nbytes();
    if (link.broken) written.zero_();
  }
  return target;
}

}  // namespace sim
