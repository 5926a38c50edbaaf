// Device memory is host memory from an allocator that keeps CUDA's statistics.
#pragma once
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>

#include <cstring>
#include <map>
#include <mutex>

#include "runtime.h"

namespace standin {

constexpr size_t kBlock = 512;  // CUDA's allocator rounds every request up to this
constexpr size_t kLargestPoisoned = size_t(64) << 20;  // larger blocks stay untouched, and so cost no real memory

struct Usage {
  int64_t allocated = 0, peak = 0, capacity = int64_t(80) << 30;
};

struct Block {
  int64_t bytes;
  DeviceIndex index;  // -1 for pinned host memory
};

// Never destroyed, because tensors are still freed while the process exits.
struct Heap {
  std::mutex mutex;
  std::map<const void*, Block> blocks;
  std::array<Usage, kDevices> usage;
  void (*on_out_of_memory)() = nullptr;
};
inline Heap& heap = *new Heap;

inline void* allocate_block(size_t requested, DeviceIndex index) {
  int64_t bytes = (requested + kBlock - 1) / kBlock * kBlock;
  if (index >= 0 && heap.usage[index].allocated + bytes > heap.usage[index].capacity) {
    if (heap.on_out_of_memory) heap.on_out_of_memory();
    TORCH_CHECK_WITH(OutOfMemoryError, false, "CUDA out of memory. Tried to allocate ", requested, " bytes.");
  }
  if (!bytes) return nullptr;
  void* pointer = std::aligned_alloc(kBlock, bytes);
  TORCH_CHECK_WITH(OutOfMemoryError, pointer, "The host has no room for the stand-in's ", requested, " bytes.");
  // All ones is NaN in every float dtype, which shows up code that reads memory before it writes it.
  if (bytes <= kLargestPoisoned) std::memset(pointer, 0xff, bytes);

  std::lock_guard lock(heap.mutex);
  heap.blocks[pointer] = {bytes, index};
  if (index >= 0) {
    Usage& usage = heap.usage[index];
    usage.allocated += bytes;
    usage.peak = std::max(usage.peak, usage.allocated);
  }
  return pointer;
}

inline void free_block(void* pointer) {
  if (!pointer) return;
  std::lock_guard lock(heap.mutex);
  Block block = heap.blocks.extract(pointer).mapped();
  if (block.index >= 0) heap.usage[block.index].allocated -= block.bytes;
  std::free(pointer);
}

inline std::optional<Block> block_at(const void* pointer) {
  std::lock_guard lock(heap.mutex);
  auto found = heap.blocks.find(pointer);
  return found == heap.blocks.end() ? std::nullopt : std::optional(found->second);
}

template <bool Pinned>
struct BlockAllocator : c10::Allocator {
  DataPtr allocate(size_t bytes) override {
    void* pointer = allocate_block(bytes, Pinned ? -1 : current_index);
    return {pointer, pointer, &free_block, Pinned ? Device(kCPU) : Device(kCUDA, current_index)};
  }
  DeleterFnPtr raw_deleter() const override { return &free_block; }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
};
inline BlockAllocator<false> device_allocator;
inline BlockAllocator<true> pinned_allocator;

// The operators below make and resize tensors. They cannot run on the CPU, since they decide who owns the memory.

inline Tensor empty(IntArrayRef size, std::optional<ScalarType> dtype, std::optional<Layout>,
                    std::optional<Device> device, std::optional<bool> pin, std::optional<MemoryFormat> format) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard guard(resolve(device));
  return at::detail::empty_generic(
      size, &device_allocator, DispatchKeySet(DispatchKey::CUDA), c10::dtype_or_default(dtype), format);
}

inline Tensor empty_strided(IntArrayRef size, IntArrayRef stride, std::optional<ScalarType> dtype,
                            std::optional<Layout>, std::optional<Device> device, std::optional<bool>) {
  c10::DeviceGuard guard(resolve(device));
  return at::detail::empty_strided_generic(
      size, stride, &device_allocator, DispatchKeySet(DispatchKey::CUDA), c10::dtype_or_default(dtype));
}

inline void resize_storage(StorageImpl* storage, size_t bytes) {
  c10::DeviceGuard guard(storage->device());
  DataPtr data = device_allocator.allocate(bytes);
  if (size_t kept = std::min(bytes, storage->nbytes())) std::memcpy(data.get(), storage->data(), kept);
  storage->set_data_ptr_noswap(std::move(data));
  storage->set_nbytes(bytes);
}

inline void grow_storage_to_fit(const Tensor& tensor) {
  size_t needed =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  if (needed > tensor.storage().nbytes()) resize_storage(tensor.storage().unsafeGetStorageImpl(), needed);
}

inline const Tensor& resize(const Tensor& tensor, IntArrayRef size, std::optional<MemoryFormat>) {
  if (tensor.sizes() != size) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  grow_storage_to_fit(tensor);
  return tensor;
}

inline Tensor& set_view(Tensor& tensor, Storage storage, int64_t offset, IntArrayRef size, IntArrayRef stride) {
  TORCH_CHECK(tensor.device() == storage.device(), "Attempted to set the storage of a tensor on device ",
              tensor.device(), " to a storage on different device ", storage.device());
  TensorImpl* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(storage);
  impl->set_storage_offset(offset);
  stride.empty() ? impl->set_sizes_contiguous(size) : impl->set_sizes_and_strides(size, stride);
  grow_storage_to_fit(tensor);
  return tensor;
}

inline Tensor& set_storage(Tensor& tensor, Storage storage) {
  return set_view(tensor, storage, 0, {int64_t(storage.nbytes() / tensor.itemsize())}, {1});
}

inline Tensor& set_tensor(Tensor& tensor, const Tensor& source) {
  return set_view(tensor, source.storage(), source.storage_offset(), source.sizes(), source.strides());
}

}  // namespace standin
