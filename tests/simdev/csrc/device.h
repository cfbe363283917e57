// Which device and stream each thread is on.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>
#include <atomic>

#include "waits.h"

namespace sim {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

constexpr auto kSim = c10::DeviceType::PrivateUse1;
constexpr int kDeviceCount = SIM_DEVICE_COUNT;

inline thread_local DeviceIndex current_device = 0;
inline thread_local std::array<c10::StreamId, kDeviceCount> current_streams{};
inline std::atomic<c10::StreamId> last_stream_id{0};

// A bare "sim" means the current device, as a bare "cuda" does.
inline DeviceIndex index_of(Device device) {
  DeviceIndex index = device.has_index() ? device.index() : current_device;
  TORCH_CHECK(index < kDeviceCount, "invalid device ordinal: ", device, " of ", kDeviceCount, " devices");
  return index;
}

inline Stream stream_on(Device device, c10::StreamId id) {
  return Stream(Stream::UNSAFE, Device(kSim, index_of(device)), id);
}

struct DeviceRuntime final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kSim; }
  DeviceIndex deviceCount() const noexcept override { return kDeviceCount; }

  Device getDevice() const override { return Device(kSim, current_device); }
  void setDevice(Device device) const override { current_device = index_of(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  Stream getStream(Device device) const override { return stream_on(device, current_streams[index_of(device)]); }
  Stream getDefaultStream(Device device) const override { return stream_on(device, 0); }
  Stream getNewStream(Device device, int) const override { return stream_on(device, ++last_stream_id); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream exchangeStream(Stream stream) const override {
    Stream previous = getStream(stream.device());
    current_streams[previous.device_index()] = stream.id();
    return previous;
  }

  // Every kernel has finished when it returns, so there is never anything to wait for, only waits to count.
  // Torch 2.16 takes an event with no handle for one that was never recorded.
  void record(void** event, const Stream&, const DeviceIndex, const c10::EventFlag) const override { *event = event; }
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeEvent(void*) const override { HostWaits::get().add("synchronize event"); }
  void synchronizeStream(const Stream&) const override { HostWaits::get().add("synchronize stream"); }
  void synchronizeDevice(const DeviceIndex) const override { HostWaits::get().add("synchronize device"); }
};

}  // namespace sim
