// Every other operator: check CUDA's rules, run the CPU's kernel on the same memory, and put the results on the device.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>

#include <set>
#include <span>

#include "memory.h"

namespace standin {

// Shows device tensors as CPU tensors. Those that share a storage still do, so torch's checks for overlap hold.
class HostViews {
 public:
  Tensor operator()(const Tensor& tensor) {
    if (!tensor.defined() || !tensor.is_cuda()) return tensor;
    const Storage& storage = tensor.storage();
    Storage& shown = storages_[storage.unsafeGetStorageImpl()];
    if (!shown) {
      auto release = [](void* owner) { delete static_cast<Storage*>(owner); };
      DataPtr data(const_cast<void*>(storage.data()), new Storage(storage), release, Device(kCPU));
      shown = Storage(Storage::use_byte_size_t(), storage.nbytes(), std::move(data), c10::GetCPUAllocator(), true);
    }
    auto view = at::detail::make_tensor<TensorImpl>(Storage(shown), DispatchKeySet(DispatchKey::CPU), tensor.dtype());
    view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
    return view;
  }

 private:
  std::map<StorageImpl*, Storage> storages_;
};

// Autograd and autocast have seen the operator already, and must not see what its CPU kernel calls.
struct BelowAutograd : c10::impl::ExcludeDispatchKeyGuard {
  BelowAutograd()
      : ExcludeDispatchKeyGuard(c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset) {}
};

inline Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  if (to.is_meta()) return to;
  if (to.is_cuda() != from.is_cuda() && !non_blocking && to.numel()) wait_for_device();
  BelowAutograd below;
  HostViews on_host;
  on_host(to).copy_(on_host(from));
  return to;
}

inline Tensor to_device(const Tensor& result, Device device) {
  if (!result.defined() || result.is_cuda()) return result;
  Tensor dense = result.is_non_overlapping_and_dense() ? result : result.contiguous();
  Tensor moved = standin::empty_strided(dense.sizes(), dense.strides(), dense.scalar_type(), {}, device, {});
  if (dense.numel()) std::memcpy(moved.mutable_data_ptr(), dense.const_data_ptr(), dense.nbytes());
  return moved;
}

// Replaces each tensor in an operator's argument or result.
template <typename Function>
void map_tensors(IValue& value, Function function) {
  if (value.isTensor()) {
    value = function(value.toTensor());
  } else if (value.isTensorList()) {
    c10::List<Tensor> mapped;
    for (const Tensor& tensor : value.toTensorVector()) mapped.push_back(function(tensor));
    value = mapped;
  } else if (value.isOptionalTensorList()) {
    c10::List<std::optional<Tensor>> mapped;
    for (auto& tensor : value.toOptionalTensorVector()) mapped.push_back(tensor ? function(*tensor) : tensor);
    value = mapped;
  }
}

// The host needs the device's values for these: they return a number, or a tensor whose shape depends on the values.
inline const std::set<std::string> kWaiting = {
    "aten::_local_scalar_dense", "aten::equal",   "aten::nonzero",    "aten::masked_select",      "aten::bincount",
    "aten::_unique",             "aten::_unique2", "aten::unique_dim", "aten::unique_consecutive",
};
// These take indices from the CPU too.
inline const std::set<std::string> kIndexing = {"aten::index", "aten::_unsafe_index", "aten::_index_put_impl_"};
// Like the pointwise operators, these take a CPU tensor with no dimensions as a number.
inline const std::set<std::string> kTakingNumbers = {
    "aten::fill_", "aten::masked_fill_", "aten::index_fill_", "aten::where", "aten::floor_divide", "aten::floor_divide_",
};

inline bool is_written(const c10::Argument& argument) { return argument.alias_info() && argument.alias_info()->isWrite(); }

// Raises as CUDA does unless the arguments are on one device, and returns that device.
inline Device common_device(const c10::OperatorHandle& op, c10::ArrayRef<IValue> arguments) {
  const std::string& name = op.schema().name();
  bool indexes = kIndexing.count(name);
  bool takes_numbers = op.hasTag(Tag::pointwise) || indexes || kTakingNumbers.count(name) ||
      name.starts_with("aten::_foreach") || name.starts_with("aten::_fused_");
  std::optional<Device> common;
  for (size_t i = 0; i < arguments.size(); i++) {
    const c10::Argument& argument = op.schema().arguments()[i];
    IValue value = arguments[i];
    if (value.isDevice() && !common) common = resolve(value.toDevice());
    if (value.isGenerator()) {
      TORCH_CHECK(value.toGenerator().device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
    }
    map_tensors(value, [&](const Tensor& tensor) {
      if (!tensor.defined()) return tensor;
      bool is_number = takes_numbers && tensor.dim() == 0 && !is_written(argument);
      if (tensor.is_cpu() && (is_number || (indexes && argument.name() == "indices"))) return tensor;
      if (!common && tensor.is_cuda()) common = tensor.device();
      TORCH_CHECK(tensor.device() == common, "Expected all tensors to be on the same device, but found at least two ",
                  "devices, ", resolve(common), " and ", tensor.device(), "! (argument ", argument.name(), " of ", name, ")");
      return tensor;
    });
  }
  return resolve(common);
}

inline bool waits(const std::string& name, c10::ArrayRef<IValue> arguments) {
  if (name == "aten::repeat_interleave") return arguments.back().isNone();  // unless it is given output_size
  if (name != "aten::_index_put_impl_") return kWaiting.count(name);  // for x[mask], torch has called nonzero itself
  // A mask becomes indices through nonzero, and CPU tensors are copied over. Only `x[mask] = number` needs neither.
  bool has_mask = false, has_host_indices = false;
  for (auto& index : arguments[1].toOptionalTensorVector()) {
    if (!index || !index->defined()) continue;
    has_mask |= index->scalar_type() == kBool;
    has_host_indices |= index->is_cpu();
  }
  bool puts_number = arguments[2].toTensor().is_cpu();
  return has_host_indices || has_mask != puts_number;
}

// While this lives, the CPU's kernels draw from a device's stream.
class DrawFrom {
 public:
  explicit DrawFrom(Generator generator) : generator_(generator) { cpu_.set_state(generator_.get_state()); }
  ~DrawFrom() {
    generator_.set_state(cpu_.get_state());
    cpu_.set_state(cpu_state_);
  }

 private:
  Generator generator_, cpu_ = at::detail::getDefaultCPUGenerator();
  Tensor cpu_state_ = cpu_.get_state();
};

// A CPU kernel may have resized the view of an `out` argument. The device's tensor follows it.
inline void follow_resize(const Tensor& tensor, const Tensor& view) {
  if (!tensor.defined() || !tensor.is_cuda()) return;
  bool moved = tensor.storage().data() != view.storage().data();
  if (!moved && tensor.sizes() == view.sizes() && tensor.strides() == view.strides()) return;
  Tensor values = view.clone();
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(view.sizes(), view.strides());
  grow_storage_to_fit(tensor);
  HostViews()(tensor).copy_(values);
}

inline void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const size_t count = schema.arguments().size(), first = stack->size() - count;
  const std::vector<IValue> arguments(stack->begin() + first, stack->end());
  const Device device = common_device(op, arguments);
  if (waits(schema.name(), arguments)) wait_for_device();

  BelowAutograd below;
  HostViews on_host;
  Generator generator = default_generator(device.index());
  for (IValue& value : std::span(*stack).last(count)) {
    if (value.isDevice()) value = Device(kCPU);
    if (value.isGenerator()) generator = std::exchange(value, IValue()).toGenerator();
    map_tensors(value, std::ref(on_host));
  }
  const std::vector<IValue> views(stack->begin() + first, stack->end());
  {
    std::optional<DrawFrom> drawing;
    if (op.hasTag(Tag::nondeterministic_seeded)) drawing.emplace(generator);
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  }

  for (size_t i = 0; i < count; i++) {
    if (is_written(schema.arguments()[i]) && arguments[i].isTensor()) {
      follow_resize(arguments[i].toTensor(), views[i].toTensor());
    }
  }
  for (size_t r = 0; r < schema.returns().size(); r++) {
    IValue& result = (*stack)[first + r];
    const c10::AliasInfo* alias = schema.returns()[r].alias_info();
    if (!alias) {
      map_tensors(result, [&](const Tensor& tensor) { return to_device(tensor, device); });
      continue;
    }
    TORCH_CHECK(alias->isWrite(), "The stand-in has no kernel for the view operator ", schema.name());
    for (size_t i = 0; i < count; i++) {  // an in-place operator returns its own argument
      const c10::AliasInfo* other = schema.arguments()[i].alias_info();
      if (other && *other == *alias) result = arguments[i];
    }
  }
}

}  // namespace standin
