// Registers the stand-in as torch's "cuda" device. It is the only source file, so torch's headers are compiled once.
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include "fallback.h"

REGISTER_ALLOCATOR(c10::kCUDA, &standin::device_allocator)

namespace c10::impl {
C10_REGISTER_GUARD_IMPL(CUDA, standin::DeviceGuard)
}

namespace at {
struct CUDAHooks : CUDAHooksInterface {  // torch looks this name up once, so the library must be loaded before it
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return standin::kDevices; }
  DeviceIndex deviceCount() const override { return standin::kDevices; }
  DeviceIndex current_device() const override { return standin::current_index; }
  DeviceIndex getCurrentDevice() const override { return standin::current_index; }
  Allocator* getCUDADeviceAllocator() const override { return &standin::device_allocator; }
  Allocator* getPinnedMemoryAllocator() const override { return &standin::pinned_allocator; }
  bool isPinnedPtr(const void* pointer) const override { return standin::block_at(pointer).has_value(); }
  Device getDeviceFromPtr(void* pointer) const override { return {kCUDA, standin::block_at(pointer).value().index}; }
  const Generator& getDefaultGenerator(DeviceIndex index) const override { return standin::default_generator(index); }
  Generator getNewGenerator(DeviceIndex index) const override {
    return make_generator<standin::DeviceGenerator>(Device(kCUDA, index));
  }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

namespace standin {

static torch::CppFunction on_cpu() { return torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>(); }

TORCH_LIBRARY_IMPL(_, CUDA, m) { m.fallback(on_cpu()); }

TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  m.impl("empty.memory_format", standin::empty);
  m.impl("empty_strided", standin::empty_strided);
  m.impl("resize_", resize);
  m.impl("set_.source_Storage_storage_offset", set_view);
  m.impl("set_.source_Storage", set_storage);
  m.impl("set_.source_Tensor", set_tensor);
  m.impl("copy_", standin::copy);
  m.impl("record_stream", [](Tensor&, Stream) {});

  // Views touch no data, so torch's own functions serve any device.
  m.impl("as_strided", native::as_strided_tensorimpl);
  m.impl("view", native::view);
  m.impl("_reshape_alias", native::_reshape_alias);
  m.impl("unfold", native::unfold);
  m.impl("view_as_real", native::view_as_real);
  m.impl("view_as_complex", native::view_as_complex);
  m.impl("is_set_to", native::is_set_to);

  // CUDA has kernels for these. Without one, torch would compose them of other operators and keep more for backward.
  for (const char* name : {"native_layer_norm", "native_group_norm", "_embedding_bag"}) m.impl(name, on_cpu());

  // scaled_dot_product_attention asks this stub for its back end. attention.py answers.
  native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(&at::_fused_sdp_choice);
}

// What the Python side calls, as torch.ops.standin_cuda.
TORCH_LIBRARY(standin_cuda, m) {
  m.def("on_host", [](const Tensor& tensor) { return HostViews()(tensor); });
  m.def("resize_storage", [](const Tensor& tensor, int64_t bytes) {
    resize_storage(tensor.storage().unsafeGetStorageImpl(), bytes);
  });
  m.def("set_default_generator", [](Generator given) { default_generator(given.device().index()) = given; });
}

}  // namespace standin

// The rest is called through ctypes, which a profiler or a dispatch mode does not see.
extern "C" {
using namespace standin;

int64_t standin_get_device() { return current_index; }
void standin_set_device(int64_t index) { current_index = index; }
Usage* standin_usage(int64_t index) { return &heap.usage.at(index); }
void standin_on_out_of_memory(void (*observer)()) { heap.on_out_of_memory = observer; }
int64_t standin_get_sync_debug_mode() { return sync_debug_mode; }
void standin_set_sync_debug_mode(int64_t mode) { sync_debug_mode = mode; }

void standin_for_each_block(void (*visit)(int64_t index, int64_t bytes)) {
  std::unique_lock lock(heap.mutex);
  auto blocks = heap.blocks;  // a copy, as Python may free tensors during a visit
  lock.unlock();
  for (auto& [pointer, block] : blocks) {
    if (block.index >= 0) visit(block.index, block.bytes);
  }
}
}
