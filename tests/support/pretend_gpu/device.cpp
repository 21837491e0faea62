// Gives the dispatcher's CUDA key a device: memory from the host, and every operator by way of its CPU kernel.
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <set>

#include "launches.h"

namespace {

constexpr DeviceIndex DEVICES = 2;

// The operators that the fallback itself is made of

using std::optional;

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
    if (!to.numel()) return to;
    begin_launch();
    will_write(to);
    if (is_recording()) recorded.push_back([to = as_captured(to), from = as_captured(from)] { on_host(to).copy_(on_host(from)); });
    on_host(to).copy_(on_host(from));
    return to;
}

void copy_each(TensorList to, TensorList from, bool non_blocking) {
    const long before = launches;
    for (size_t place = 0; place < to.size(); place++) copy(const_cast<Tensor&>(to[place]), from[place], non_blocking);
    if (to[0].device() == from[0].device() && !capture_pool) launches = before + 1;  // CUDA has one kernel for that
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

template <class Change> IValue with_each_tensor(const IValue& value, const Change& change) {
    if (value.isTensor()) return change(value.toTensor());
    if (!value.isList()) return value;
    c10::impl::GenericList changed(value.toList().elementType());
    for (const IValue& element : value.toListRef()) changed.push_back(with_each_tensor(element, change));
    return changed;
}

torch::jit::Stack all_as_captured(ArrayRef<IValue> values) {
    torch::jit::Stack captured;
    for (const IValue& value : values) captured.push_back(with_each_tensor(value, as_captured));
    return captured;
}

std::vector<Tensor> tensors_in(ArrayRef<IValue> values) {
    std::vector<Tensor> tensors;
    const auto note = [&](const Tensor& tensor) { return tensors.emplace_back(tensor); };
    for (const IValue& value : values) with_each_tensor(value, note);
    return tensors;
}

void run_again(const c10::OperatorHandle& op, torch::jit::Stack stack, const std::vector<Tensor>& outputs) {
    native::cpu_fallback(op, &stack, /*error_on_views=*/true);
    const std::vector<Tensor> results = tensors_in(stack);
    for (size_t place = 0; place < outputs.size(); place++)
        if (outputs[place].defined()) on_host(outputs[place]).copy_(on_host(results[place]));
}

void by_cpu_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    static const std::set<std::string> sized_by_values = {
        "aten::nonzero", "aten::masked_select", "aten::_unique2", "aten::repeat_interleave", "aten::equal", "aten::bincount"};
    const auto& schema = op.schema();
    const torch::jit::Stack arguments = torch::jit::last(*stack, schema.arguments().size()).vec();
    check_devices(schema, arguments);
    if (sized_by_values.count(schema.name())) host_waits(schema.name());
    begin_launch();
    for (size_t place = 0; place < arguments.size(); place++)
        if (const auto* alias = schema.arguments()[place].alias_info(); alias && alias->isWrite())
            for (const Tensor& written : tensors_in(arguments[place])) will_write(written);
    {
        const Emulating scope;
        native::cpu_fallback(op, stack, /*error_on_views=*/true);
    }
    if (!is_recording()) return;
    const auto outputs = tensors_in(all_as_captured(torch::jit::last(*stack, schema.returns().size())));
    recorded.push_back([op, given = all_as_captured(arguments), outputs] { run_again(op, given, outputs); });
}

// What torch asks of a kind of device. A stream's work is always done, and only a capture tells streams apart.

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
    c10::Stream getStream(Device device) const override { return c10::Stream(c10::Stream::UNSAFE, device, current_stream); }
    c10::Stream getDefaultStream(Device device) const override { return c10::Stream(c10::Stream::DEFAULT, device); }
    c10::Stream getNewStream(Device device, int) const override { return getStream(device); }
    c10::Stream exchangeStream(c10::Stream stream) const override {
        return c10::Stream(c10::Stream::UNSAFE, stream.device(), std::exchange(current_stream, stream.id()));
    }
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
    library.impl("_foreach_copy_", copy_each);
    // CUDA has one kernel for each of these, where other devices loop over the tensors.
    for (const char* name : {"_foreach_zero_", "_foreach_add_.Scalar", "_foreach_mul_.Scalar", "_foreach_sub_.List",
                             "_foreach_lerp_.Scalar", "_foreach_norm.Scalar"})
        library.impl(name, torch::CppFunction::makeFromBoxedFunction<&by_cpu_kernel>());
}

TORCH_LIBRARY(pretend_gpu, library) {
    library.def("on_host(Tensor tensor) -> Tensor", on_host);
    library.def("host_waits(str cause) -> ()", [](std::string cause) { host_waits(cause); });
    library.def("as_captured(Tensor tensor) -> Tensor", as_captured);
    library.def("launch() -> ()", begin_launch);
    library.def("will_write(Tensor tensor) -> ()", will_write);
    library.def("replay(int number) -> ()", replay);
    library.def("begin_capture(int pool) -> ()", [](int64_t pool) {
        TORCH_CHECK(current_stream, "CUDA graphs must be captured on a non-default stream");
        TORCH_CHECK(!capture_pool, "a capture is already under way");
        capture_pool = pool;
        capture_stream = current_stream;
    });
    library.def("end_capture() -> ()", [] {
        TORCH_CHECK(capture_pool, "attempt to terminate a thread-local capture sequence from another thread");
        capture_pool = 0;
    });
}

extern "C" {
int pretend_device_count() { return DEVICES; }
int pretend_current_device() { return current; }
void pretend_set_device(int index) { current = index; }
void pretend_forbid_waiting(bool forbid) { waiting_is_forbidden = forbid; }
int pretend_pinning_devices() { return pinning_devices; }
int pretend_exchange_stream(int stream) { return std::exchange(current_stream, stream); }
int pretend_launches() { return launches; }
void pretend_emulate(int deeper) { emulating += deeper; }
int pretend_is_capturing() { return capture_pool != 0; }
int pretend_is_recording() { return is_recording(); }
int pretend_cut() { return cut(); }
void pretend_drop(int number) { graphs.erase(number); }
}
