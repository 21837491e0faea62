// The pretend device's memory, which is the host's, and the pools that graphs share.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/impl/alloc_cpu.h>

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>

namespace {

using namespace at;

const c10::DispatchKeySet CUDA_KEYS(c10::DispatchKey::CUDA);
thread_local DeviceIndex current = 0;
std::atomic<int> pinning_devices = 0;  // a bit for each device that was current when some thread pinned memory

void poison(void* memory, size_t bytes) {
    if (bytes) memset(memory, 0xff, bytes);  // NaN in every float type, so that reading it unwritten shows
}

// As in CUDA, a block that a capture has freed goes to a later capture in the same pool. So one graph's replay
// overwrites what another has left there.
struct Block { long pool; size_t bytes; };
std::mutex pools_lock;
std::map<void*, Block> pooled;
std::map<long, std::multimap<size_t, void*>> unused;  // by pool and size
thread_local long capture_pool = 0;  // 0 outside a capture
thread_local std::vector<std::pair<void*, size_t>> allocated_in_capture;

void back_to_pool(void* memory) {
    const std::lock_guard lock(pools_lock);
    const Block block = pooled.at(memory);
    unused[block.pool].emplace(block.bytes, memory);
}

void* from_pool(size_t bytes) {
    const std::lock_guard lock(pools_lock);
    auto& blocks = unused[capture_pool];
    void* memory;
    if (const auto smallest = blocks.lower_bound(bytes); smallest != blocks.end()) {
        memory = smallest->second;
        blocks.erase(smallest);
    } else {
        memory = c10::alloc_cpu(bytes);
        pooled[memory] = {capture_pool, bytes};
    }
    allocated_in_capture.emplace_back(memory, bytes);
    return memory;
}

void free_pinned(void* memory) { c10::free_cpu(memory); }

struct HostMemory : c10::Allocator {
    const bool is_pinned;
    explicit HostMemory(bool is_pinned) : is_pinned(is_pinned) {}

    c10::DataPtr allocate(size_t bytes) override {
        if (is_pinned) {
            pinning_devices |= 1 << current;
            void* memory = c10::alloc_cpu(bytes);
            return {memory, memory, free_pinned, Device(kCPU)};
        }
        const bool is_pooled = capture_pool && bytes;
        void* memory = is_pooled ? from_pool(bytes) : c10::alloc_cpu(bytes);
        poison(memory, bytes);
        return {memory, memory, is_pooled ? back_to_pool : c10::free_cpu, Device(kCUDA, current)};
    }

    void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
};

HostMemory device_memory(false), pinned_memory(true);
const bool registered = (c10::SetAllocator(kCUDA, &device_memory), true);

bool is_in_a_pool(const Tensor& tensor) { return tensor.storage().data_ptr().get_deleter() == back_to_pool; }

Tensor on_host(const Tensor& tensor) {
    if (tensor.is_cpu()) return tensor;
    if (!tensor.numel()) return at::detail::empty_cpu(tensor.sizes(), tensor.scalar_type());
    const auto keep_alive = [storage = tensor.storage()](void*) {};
    return from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), keep_alive, dtype(tensor.scalar_type()));
}

// A tensor as a graph knows it: by its address and shape, or by its value if it is a number on the host.
Tensor as_captured(const Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return tensor;  // a clone would make its operator compute in fp64
    if (tensor.is_cpu()) return tensor.dim() ? tensor : tensor.clone();
    Storage storage = tensor.storage();  // other memory is kept, so that a stale address gives stale values and no crash
    if (is_in_a_pool(tensor))
        storage = Storage(Storage::use_byte_size_t(), storage.nbytes(), DataPtr(storage.mutable_data(), tensor.device()));
    Tensor same = at::detail::make_tensor<TensorImpl>(std::move(storage), CUDA_KEYS, tensor.dtype());
    same.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
    return same;
}

}  // namespace
