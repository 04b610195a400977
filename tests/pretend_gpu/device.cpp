// A pretend CUDA device for torch's CPU wheel. Its tensors say that they are on cuda:N, and their memory is the host's.
// Each operation checks CUDA's rules about devices, labels its tensors as the CPU's, runs the CPU's kernel, and labels
// them back. pretend_gpu.py builds and loads this file.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <torch/library.h>

using namespace c10;

static const DeviceIndex N_DEVICES = 2;
static DeviceIndex current_device = 0;

// torch asks these two classes whether CUDA exists, and which device and stream are current.
struct Guard : impl::NoOpDeviceGuardImpl<DeviceType::CUDA> {
  Device getDevice() const override { return {kCUDA, current_device}; }
  Device exchangeDevice(Device) const override { return getDevice(); }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, getDevice()); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream) const noexcept override { return getStream(getDevice()); }
  DeviceIndex deviceCount() const noexcept override { return N_DEVICES; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return N_DEVICES; }
  int getNumGPUs() const override { return N_DEVICES; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

// This is a subclass only because a tensor's device is a protected member.
struct Label : TensorImpl {
  static void set(const std::vector<at::Tensor>& tensors, Device device) {
    for (const auto& tensor : tensors) {
      TensorImpl* impl = tensor.unsafeGetTensorImpl();
      impl->*(&Label::device_opt_) = device;
      impl->_change_backend_component_keys(device);
      impl->unsafe_storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().unsafe_set_device(device);
    }
  }
};

static void collect_tensors(const IValue& value, std::vector<at::Tensor>& found) {
  if (value.isTensor() && value.toTensor().defined()) {
    found.push_back(value.toTensor());
  } else if (value.isList()) {
    for (const auto& item : value.toListRef()) collect_tensors(item, found);
  }
}

static bool contains(const std::string& name, const char* part) { return name.find(part) != std::string::npos; }

// CUDA takes a tensor of the host's only in a copy, as an index, or as a scalar that it reads.
static bool may_be_on_host(const std::string& name, const Argument& argument, const at::Tensor& tensor) {
  bool is_index = (name == "aten::index" || contains(name, "index_put")) && argument.name() == "indices";
  bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
  bool takes_scalars = !contains(name, "_fused_") && !contains(name, "c10d");
  return name == "aten::copy_" || is_index || (tensor.dim() == 0 && !is_written && takes_scalars);
}

static void run_on_cpu(const OperatorHandle& op, Stack* stack) {
  const auto& name = op.schema().name();
  const size_t first = stack->size() - op.schema().arguments().size();
  const Device gpu(kCUDA, current_device);

  std::vector<at::Tensor> on_gpu;
  for (size_t i = first; i < stack->size(); i++) {
    IValue& value = (*stack)[i];
    const auto& argument = op.schema().arguments()[i - first];
    if (value.isDevice()) {
      Device asked = value.toDevice();
      TORCH_CHECK(!asked.has_index() || asked == gpu, name, " opens a context on ", asked, ", and this rank has ", gpu);
      value = Device(kCPU);
    }
    TORCH_CHECK(!value.isGenerator(), "Expected a 'cuda' device type for generator but found 'cpu' (", name, ")");
    std::vector<at::Tensor> tensors;
    collect_tensors(value, tensors);
    for (const auto& tensor : tensors) {
      if (tensor.is_cuda()) {
        on_gpu.push_back(tensor);
      } else {
        TORCH_CHECK(may_be_on_host(name, argument, tensor), "Expected all tensors to be on the same device, but found ",
                    gpu, " and cpu (", name, ", argument ", argument.name(), ")");
      }
    }
  }

  Label::set(on_gpu, kCPU);
  try {
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
    // A collective runs in another thread, and must finish before its tensors are labelled back.
    for (size_t i = first; i < stack->size(); i++) {
      if (contains(name, "c10d") && (*stack)[i].isCustomClass()) (*stack)[i].toCustomClass<c10d::Work>()->wait();
    }
  } catch (...) {
    Label::set(on_gpu, gpu);
    throw;
  }
  if (name != "aten::copy_") {  // A copy returns its destination, which may be on the host.
    for (size_t i = first; i < stack->size(); i++) collect_tensors((*stack)[i], on_gpu);
  }
  Label::set(on_gpu, gpu);
}

static void refuse(const OperatorHandle& op, Stack*) {
  TORCH_CHECK(false, "No backend type associated with device type cpu (", op.schema().name(), " under NCCL)");
}

// The library is never deleted, since that would remove its kernel.
static torch::Library* new_library(const char* space, DispatchKey key) {
  return new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
}

extern "C" void add_cuda_kernel(const char* space, const char* name) {
  new_library(space, DispatchKey::CUDA)->impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

extern "C" void refuse_host_tensors(const char* space, const char* name) {
  new_library(space, DispatchKey::AutogradCPU)->impl(name, torch::CppFunction::makeFromBoxedFunction<&refuse>());
}

extern "C" void set_device(int index) { current_device = index; }

extern "C" int get_device() { return current_device; }
