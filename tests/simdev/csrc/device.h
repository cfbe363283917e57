// Which device and stream each thread is on.
#pragma once

#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <array>
#include <atomic>

namespace sim {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

constexpr auto kSim = c10::DeviceType::PrivateUse1;
constexpr int kDeviceCount = SIM_DEVICE_COUNT;

inline thread_local DeviceIndex current_device = 0;
inline thread_local std::array<c10::StreamId, kDeviceCount> current_streams{};

// A bare "sim" means the current device, as a bare "cuda" does.
inline DeviceIndex index_of(Device device) {
  DeviceIndex index = device.has_index() ? device.index() : current_device;
  TORCH_CHECK(index < kDeviceCount, "invalid device ordinal: ", device, " of ", kDeviceCount, " devices");
  return index;
}

inline Stream stream_on(Device device, c10::StreamId id) {
  return Stream(Stream::UNSAFE, Device(kSim, index_of(device)), id);
}

inline Stream current_stream(Device device) { return stream_on(device, current_streams[index_of(device)]); }

// As on CUDA, "new" streams come in turn from 32 for each device and priority, so the 33rd is the first again.
inline Stream next_stream(Device device, int priority) {
  constexpr int kStreams = 32, kPriorities = 4;
  static std::atomic<uint32_t> taken[kDeviceCount][kPriorities];
  const int level = std::clamp(-priority, 0, kPriorities - 1);
  return stream_on(device, 1 + level * kStreams + taken[index_of(device)][level]++ % kStreams);
}

}  // namespace sim
