// The launches of kernels on the pretend device: they are counted, and during a capture recorded.
//
// A real capture runs nothing. Here each kernel must run to give its output's shape, so all that a capture has written
// is undone before the next real launch.
#pragma once

#include <functional>

#include "memory.h"

namespace {

using Kernels = std::vector<std::function<void()>>;

thread_local int emulating = 0;  // the depth of kernels, whose own copies and operators are not the program's
thread_local StreamId current_stream = 0, capture_stream = 0;
thread_local Kernels recorded;
thread_local std::vector<std::pair<Tensor, Tensor>> overwritten;  // by a capture, each with its earlier values
std::map<long, Kernels> graphs;
std::atomic<long> launches = 0;
std::atomic<bool> waiting_is_forbidden = false;

struct Emulating {
    Emulating() { emulating++; }
    ~Emulating() { emulating--; }
};

bool is_recording() { return capture_pool && !emulating; }

void host_waits(const std::string& cause) {
    TORCH_CHECK(!is_recording(), "operation not permitted when stream is capturing: ", cause);
    TORCH_CHECK(emulating || !waiting_is_forbidden, "called a synchronizing CUDA operation: ", cause);
}

void undo_capture() {
    for (; !overwritten.empty(); overwritten.pop_back()) overwritten.back().first.copy_(overwritten.back().second);
    for (const auto [memory, bytes] : allocated_in_capture) poison(memory, bytes);
    allocated_in_capture.clear();
}

void begin_launch() {
    if (emulating) return;
    if (capture_pool) {
        TORCH_CHECK(current_stream == capture_stream, "operation would make the legacy stream depend on a capturing stream");
    } else {
        undo_capture();
        launches++;
    }
}

void will_write(const Tensor& tensor) {
    if (!is_recording() || !tensor.defined() || !tensor.numel() || is_in_a_pool(tensor)) return;
    overwritten.emplace_back(on_host(tensor), on_host(tensor).clone());
}

// Keeps the kernels that were recorded since the last call, and returns their number.
long cut() {
    static long count = 0;
    graphs[++count] = std::exchange(recorded, {});
    return count;
}

void replay(int64_t number) {
    for (const auto& kernel : graphs.at(number)) kernel();
}

}  // namespace
