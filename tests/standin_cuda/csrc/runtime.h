// The current device, streams and events, random generators, and the report of a wait.
#pragma once
#include <ATen/CPUGeneratorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>
#include <atomic>

namespace standin {
using namespace at;

constexpr DeviceIndex kDevices = 2;  // Python chooses how many of them a program sees
inline thread_local DeviceIndex current_index = 0;

// "cuda" without an index means the thread's current device.
inline Device resolve(std::optional<Device> device) {
  DeviceIndex index = device && device->has_index() ? device->index() : current_index;
  TORCH_CHECK(index < kDevices, "CUDA error: invalid device ordinal");
  return Device(kCUDA, index);
}

// As in torch.cuda.set_sync_debug_mode: 0 is silent, 1 warns and 2 raises.
inline std::atomic<int64_t> sync_debug_mode = 0;

inline void wait_for_device() {
  TORCH_CHECK(sync_debug_mode != 2, "called a synchronizing CUDA operation");
  if (sync_debug_mode == 1) TORCH_WARN("called a synchronizing CUDA operation");
}

// Each operator has finished when it returns, so one stream serves for all, and every event has happened.
struct DeviceGuard : c10::impl::NoOpDeviceGuardImpl<kCUDA> {
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return resolve(std::nullopt); }
  void setDevice(Device device) const override { current_index = resolve(device).index(); }
  void uncheckedSetDevice(Device device) const noexcept override { setDevice(device); }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const noexcept override { return Stream(Stream::DEFAULT, resolve(device)); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  bool isStreamCapturing(const Stream&) const override { return false; }

  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override { wait_for_device(); }
  void synchronizeDevice(const DeviceIndex) const override { wait_for_device(); }
};

// The CPU's algorithm on a stream of its own. So the same seed draws other numbers than on the CPU, as on a GPU.
struct DeviceGenerator : CPUGeneratorImpl {
  explicit DeviceGenerator(Device device) {
    device_ = device;
    key_set_ = DispatchKeySet(DispatchKey::CUDA);
    set_current_seed(c10::default_rng_seed_val);
  }
  void set_current_seed(uint64_t seed) override { CPUGeneratorImpl::set_current_seed(seed ^ kSalt); }
  uint64_t current_seed() const override { return CPUGeneratorImpl::current_seed() ^ kSalt; }

  static constexpr uint64_t kSalt = 0x5bd1e995;
};

inline Generator& default_generator(DeviceIndex index) {
  static auto* generators = new std::array{
      make_generator<DeviceGenerator>(Device(kCUDA, 0)), make_generator<DeviceGenerator>(Device(kCUDA, 1))};
  return generators->at(index < 0 ? current_index : index);
}

}  // namespace standin
