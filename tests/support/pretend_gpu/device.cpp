// Gives the dispatcher's CUDA key a device: memory from the host, and every operator by way of its CPU kernel.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>
#include <set>

using namespace at;

namespace {

constexpr DeviceIndex DEVICES = 2;
thread_local DeviceIndex current = 0;
thread_local int emulating = 0;  // the depth of fallbacks, whose own copies are not the program's
std::atomic<bool> waiting_is_forbidden = false;

void host_waits(const std::string& cause) {
    TORCH_CHECK(emulating || !waiting_is_forbidden, "called a synchronizing CUDA operation: ", cause);
}

// Memory

void free_pinned(void* memory) { c10::free_cpu(memory); }

struct HostMemory : c10::Allocator {
    const bool is_pinned;
    explicit HostMemory(bool is_pinned) : is_pinned(is_pinned) {}

    c10::DataPtr allocate(size_t bytes) override {
        void* memory = c10::alloc_cpu(bytes);
        if (is_pinned) return {memory, memory, free_pinned, Device(kCPU)};
        if (bytes) memset(memory, 0xff, bytes);  // NaN in every float type, so that reading it unwritten shows
        return {memory, memory, c10::free_cpu, Device(kCUDA, current)};
    }

    void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
};

HostMemory device_memory(false), pinned_memory(true);
const bool registered = (c10::SetAllocator(kCUDA, &device_memory), true);

Tensor on_host(const Tensor& tensor) {
    if (tensor.is_cpu()) return tensor;
    if (!tensor.numel()) return at::detail::empty_cpu(tensor.sizes(), tensor.scalar_type());
    const auto keep_alive = [storage = tensor.storage()](void*) {};
    return from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), keep_alive, dtype(tensor.scalar_type()));
}

// The operators that the fallback itself is made of

using std::optional;
const c10::DispatchKeySet CUDA_KEYS(c10::DispatchKey::CUDA);

Tensor new_tensor(IntArrayRef sizes, optional<ScalarType> type, optional<Layout>, optional<Device> device,
                  optional<bool>, optional<MemoryFormat> format) {
    const c10::OptionalDeviceGuard guard(device);
    return at::detail::empty_generic(sizes, &device_memory, CUDA_KEYS, c10::dtype_or_default(type), format);
}

Tensor new_strided(IntArrayRef sizes, IntArrayRef strides, optional<ScalarType> type, optional<Layout>,
                   optional<Device> device, optional<bool>) {
    const c10::OptionalDeviceGuard guard(device);
    return at::detail::empty_strided_generic(sizes, strides, &device_memory, CUDA_KEYS, c10::dtype_or_default(type));
}

const Tensor& resize(const Tensor& tensor, IntArrayRef sizes, optional<MemoryFormat>) {
    if (tensor.sizes() == sizes) return tensor;
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
    auto* storage = tensor.storage().unsafeGetStorageImpl();
    const size_t needed = (tensor.storage_offset() + tensor.numel()) * tensor.itemsize();
    if (needed > storage->nbytes()) {
        const c10::DeviceGuard guard(tensor.device());
        auto larger = device_memory.allocate(needed);
        if (storage->nbytes()) memcpy(larger.get(), storage->data(), storage->nbytes());
        storage->set_data_ptr_noswap(std::move(larger));
        storage->set_nbytes(needed);
    }
    return tensor;
}

Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
    if (to.is_cpu() != from.is_cpu() && to.numel()) {
        const bool is_pinned = (to.is_cpu() ? to : from).storage().data_ptr().get_deleter() == free_pinned;
        if (!non_blocking || !is_pinned) host_waits(non_blocking ? "a copy of memory that is not pinned" : "a blocking copy");
    }
    on_host(to).copy_(on_host(from));
    return to;
}

Tensor copy_result(const Tensor& from, const Tensor& to) {
    if (to.is_cuda()) resize(to, from.sizes(), {});
    on_host(to).copy_(on_host(from));
    return to;
}

Scalar item(const Tensor& tensor) {
    host_waits("item");
    return on_host(tensor).item();
}

// Every other operator

void check_devices(const c10::FunctionSchema& schema, ArrayRef<IValue> values) {
    optional<Device> device;
    for (size_t place = 0; place < values.size(); place++) {
        const auto& argument = schema.arguments()[place];
        const bool is_index = argument.name() == "indices" && values[place].isList();
        const auto check = [&](const IValue& value) {
            if (!value.isTensor() || !value.toTensor().defined()) return;
            const Tensor& tensor = value.toTensor();
            if (is_index && (tensor.is_cpu() || tensor.scalar_type() == kBool)) return host_waits("an index to look at");
            const bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
            if (tensor.is_cpu() && !tensor.dim() && !is_written) return;  // a scalar goes with the launch
            TORCH_CHECK(tensor.is_cuda() && tensor.device() == device.value_or(tensor.device()),
                        "Expected all tensors to be on the same device, in ", schema.name());
            device = tensor.device();
        };
        if (!values[place].isList()) check(values[place]);
        else for (const IValue& value : values[place].toListRef()) check(value);
    }
}

void by_cpu_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    static const std::set<std::string> sized_by_values = {
        "aten::nonzero", "aten::masked_select", "aten::_unique2", "aten::repeat_interleave", "aten::equal", "aten::bincount"};
    check_devices(op.schema(), torch::jit::last(*stack, op.schema().arguments().size()));
    if (sized_by_values.count(op.schema().name())) host_waits(op.schema().name());
    struct Emulating {
        Emulating() { emulating++; }
        ~Emulating() { emulating--; }
    } scope;
    native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

// What torch asks of a kind of device. There is one stream, and its work is always done.

struct Guard : c10::impl::DeviceGuardImplInterface {
    c10::DeviceType type() const override { return kCUDA; }
    DeviceIndex deviceCount() const noexcept override { return DEVICES; }
    Device getDevice() const override { return {kCUDA, current}; }
    void uncheckedSetDevice(Device device) const noexcept override { current = device.has_index() ? device.index() : current; }
    void setDevice(Device device) const override { uncheckedSetDevice(device); }
    Device exchangeDevice(Device device) const override {
        const Device before = getDevice();
        setDevice(device);
        return before;
    }
    c10::Stream getStream(Device device) const override { return c10::Stream(c10::Stream::DEFAULT, device); }
    c10::Stream getDefaultStream(Device device) const override { return getStream(device); }
    c10::Stream getNewStream(Device device, int) const override { return getStream(device); }
    c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }
    bool queryStream(const c10::Stream&) const override { return true; }
    void synchronizeStream(const c10::Stream&) const override { host_waits("a stream"); }
    void record(void**, const c10::Stream&, const DeviceIndex, const c10::EventFlag) const override {}
    void block(void*, const c10::Stream&) const override {}
    bool queryEvent(void*) const override { return true; }
    void destroyEvent(void*, const DeviceIndex) const noexcept override {}
};

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

}  // namespace

namespace at {
struct CUDAHooks : CUDAHooksInterface {
    explicit CUDAHooks(CUDAHooksArgs) {}
    void init() const override {}
    bool isBuilt() const override { return true; }
    bool hasCUDA() const override { return true; }
    bool isAvailable() const override { return true; }
    bool hasPrimaryContext(DeviceIndex) const override { return true; }
    bool isPinnedPtr(const void*) const override { return false; }
    DeviceIndex deviceCount() const override { return DEVICES; }
    DeviceIndex getCurrentDevice() const override { return current; }
    Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<&by_cpu_kernel>()); }

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
    library.impl("empty.memory_format", new_tensor);
    library.impl("empty_strided", new_strided);
    library.impl("resize_", resize);
    library.impl("copy_", copy);
    library.impl("_copy_from_and_resize", copy_result);
    library.impl("_local_scalar_dense", item);
    library.impl("as_strided", native::as_strided_tensorimpl);
    library.impl("view", native::view);
    library.impl("unfold", native::unfold);
    library.impl("_reshape_alias", native::_reshape_alias);
}

TORCH_LIBRARY(pretend_gpu, library) {
    library.def("on_host(Tensor tensor) -> Tensor", on_host);
    library.def("host_waits(str cause) -> ()", [](std::string cause) { host_waits(cause); });
}

extern "C" {
int pretend_device_count() { return DEVICES; }
int pretend_current_device() { return current; }
void pretend_set_device(int index) { current = index; }
void pretend_forbid_waiting(bool forbid) { waiting_is_forbidden = forbid; }
}
