// Devices, streams and events, as torch's device-neutral code asks for them.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "capture.h"

namespace sim {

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

  Stream getStream(Device device) const override { return current_stream(device); }
  Stream getDefaultStream(Device device) const override { return stream_on(device, 0); }
  Stream getNewStream(Device device, int priority) const override { return next_stream(device, priority); }
  Stream getStreamFromGlobalPool(Device device, bool high) const override { return next_stream(device, -high); }
  Stream exchangeStream(Stream stream) const override {
    Stream previous = getStream(stream.device());
    current_streams[previous.device_index()] = stream.id();
    return previous;
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& stream) const override {
    note_stream_use(data, stream);
  }

  // These override methods that torch 2.11 does not have yet.
  bool isStreamCapturing(const Stream& stream) const { return is_capturing(stream); }
  uint64_t getStreamCaptureId(const Stream& stream) const { return Captures::get().id_of(stream); }

  void record(void** event, const Stream& stream, const DeviceIndex, const c10::EventFlag) const override {
    if (!*event) *event = new Event;
    Captures::get().record(as_event(*event), stream);
  }
  void destroyEvent(void* event, const DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
  void block(void* event, const Stream& stream) const override { Captures::get().wait(as_event(event), stream); }

  // Every kernel has finished when it returns, so there is never anything to wait for, only waits to count.
  bool queryEvent(void* event) const override {
    Captures::get().check_host_access("query event", as_event(event));
    return true;
  }
  bool queryStream(const Stream& stream) const override {
    Captures::get().check_host_access("query stream", stream);
    return true;
  }
  void synchronizeEvent(void* event) const override { host_waits_for(as_event(event), "synchronize event"); }
  void synchronizeStream(const Stream& stream) const override { host_waits_for(stream, "synchronize stream"); }
  void synchronizeDevice(const DeviceIndex device) const override {
    host_waits_for(index_of(Device(kSim, device)), "synchronize device");
  }

 private:
  static Event& as_event(void* handle) { return *static_cast<Event*>(handle); }
};

}  // namespace sim
