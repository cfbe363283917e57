// The one translation unit: hands the parts to torch as its PrivateUse1 backend, and exports what Python calls.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <torch/library.h>

#include "autocast.h"
#include "fallback.h"
#include "graph.h"
#include "links.h"
#include "runtime.h"

namespace sim {
namespace {

using std::optional;
using torch::CppFunction;

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &PinnedAllocator::get(); }
  bool isPinnedPtr(const void* data) const override { return PinnedAllocator::get().owns(data); }
  void resizePrivateUse1Bytes(const Storage& storage, size_t size) const override { resize_storage(storage, size); }
};

Tensor empty(c10::IntArrayRef size, optional<c10::ScalarType> dtype, optional<c10::Layout>, optional<Device> device,
             optional<bool> /*pin_memory*/, optional<c10::MemoryFormat> format) {
  c10::DeviceGuard guard(device.value_or(Device(kSim)));
  return at::detail::empty_generic(size, &Allocator::get(), DispatchKeySet(DispatchKey::PrivateUse1),
                                   c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, optional<c10::ScalarType> dtype,
                     optional<c10::Layout>, optional<Device> device, optional<bool> /*pin_memory*/) {
  c10::DeviceGuard guard(device.value_or(Device(kSim)));
  return at::detail::empty_strided_generic(size, stride, &Allocator::get(), DispatchKeySet(DispatchKey::PrivateUse1),
                                           c10::dtype_or_default(dtype));
}

void record_stream(Tensor& tensor, Stream stream) { note_stream_use(tensor.storage().data_ptr(), stream); }

// Never destroyed: a library takes its kernels with it.
torch::Library& library(const char* name_space, DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, name_space, key, __FILE__, __LINE__);
}

void register_kernels() {
  for (auto key : {DispatchKey::PrivateUse1, DispatchKey::NestedTensorPrivateUse1})
    library("_", key).fallback(CppFunction::makeFromBoxedFunction<&run_on_host>());

  torch::Library& aten = library("aten", DispatchKey::PrivateUse1);
  aten.impl("empty.memory_format", &empty);
  aten.impl("empty_strided", &empty_strided);
  aten.impl("_copy_from", &copy_from);
  aten.impl("_foreach_copy_", CppFunction::makeFromBoxedFunction<&copy_lists>());
  aten.impl("record_stream", &record_stream);
  for (auto name : {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to",
                    "set_.source_Tensor", "set_.source_Storage", "set_.source_Storage_storage_offset"})
    aten.impl(name, CppFunction::makeFromBoxedFunction<&run_on_metadata>());
  // These have a generic kernel, which wins over a fallback and then fails or takes another path off the CPU.
  for (auto name :
       {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm", "mse_loss", "smooth_l1_loss"})
    aten.impl(name, CppFunction::makeFromBoxedFunction<&run_on_host>());

  // copy_from honours the lazy bits itself. torch would resolve them with a copy, which would recurse for ever.
  for (auto key : {DispatchKey::Conjugate, DispatchKey::Negative})
    library("aten", key).impl("_copy_from", CppFunction::makeFallthrough());

  library("_", kLendingKey).fallback(CppFunction::makeFromBoxedFunction<&pass_lent_generator>());

  library("_", DispatchKey::AutocastPrivateUse1).fallback(CppFunction::makeFallthrough());
  register_autocast_policies(library("aten", DispatchKey::AutocastPrivateUse1));
}

// Null, or the message of the error that `function` raised. The text lasts until this thread asks again.
template <class Function>
const char* error_of(Function function) {
  static thread_local std::string message;
  try {
    function();
    return nullptr;
  } catch (const c10::Error& error) {
    message = error.what_without_backtrace();
  } catch (const std::exception& error) {
    message = error.what();
  }
  return message.c_str();
}

}  // namespace

// Python checks every index first, since an exception cannot cross ctypes.
extern "C" {

void sim_register() {
  c10::impl::registerDeviceGuard(kSim, new DeviceRuntime);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  c10::SetAllocator(kSim, &Allocator::get());
  register_kernels();
}

int sim_current_device() { return current_device; }

int64_t sim_exchange_capacity(int device, int64_t nbytes) { return Allocator::get().exchange_capacity(device, nbytes); }

void sim_write_off() { Allocator::get().write_off(); }

bool sim_exchange_broken(int source, int target, bool broken) { return links[source][target].broken.exchange(broken); }

int64_t sim_moved(int source, int target) { return links[source][target].moved; }

int64_t sim_copies(int source, int target) { return links[source][target].copies; }

int64_t sim_side_stream_copies(int source, int target) { return links[source][target].side_stream_copies; }

// The text lasts until this thread asks again.
const char* sim_host_waits() {
  static thread_local std::string report;
  report = HostWaits::get().report();
  return report.c_str();
}

void sim_reset_counts() {
  for (auto& row : links)
    for (Link& link : row) link.moved = link.copies = link.side_stream_copies = 0;
  HostWaits::get().clear();
  counts::launches = counts::replays = counts::captures = 0;
}

int64_t sim_launches() { return counts::launches; }

int64_t sim_replays() { return counts::replays; }

int64_t sim_captures() { return counts::captures; }

bool sim_is_capturing() { return is_capturing(current_stream(Device(kSim))); }

Graph* sim_graph_new() { return new Graph; }

void sim_graph_delete(Graph* graph) { delete graph; }

const char* sim_graph_capture_begin(Graph* graph, int64_t pool, int mode) {
  return error_of([&] { graph->capture_begin(pool, static_cast<ErrorMode>(mode)); });
}

const char* sim_graph_capture_end(Graph* graph) {
  return error_of([&] { graph->capture_end(); });
}

const char* sim_graph_replay(Graph* graph) {
  return error_of([&] { graph->replay(); });
}

const char* sim_graph_reset(Graph* graph) {
  return error_of([&] { graph->reset(); });
}

int64_t sim_graph_kernels(const Graph* graph) { return graph->kernels(); }

int64_t sim_graph_depth(const Graph* graph) { return graph->depth(); }

}  // extern "C"
}  // namespace sim
