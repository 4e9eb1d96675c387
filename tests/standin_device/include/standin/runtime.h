// What a kernel needs from the stand-in as it runs. runtime.cpp implements it.
#pragma once

#include <stdint.h>

struct uint3 {
    unsigned x, y, z;
};
typedef uint3 dim3;

extern dim3 gridDim, blockDim;
extern uint3 blockIdx, threadIdx;
constexpr int warpSize = 32;

namespace standin {

enum Status { SUCCESS = 0, ILLEGAL_ADDRESS = 700, ASSERT = 710, LAUNCH_FAILURE = 719 };

// Every `extern __shared__` array starts here.
extern char dynamic_shared_memory[];

inline unsigned thread_rank() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }
inline int lane() { return thread_rank() % warpSize; }

void wait_for_block();
void wait_for_warp();

// Every thread of a warp offers `value`, and gets that of `source_lane` in its place.
void exchange_in_warp(void* value, unsigned size, int source_lane);

// Ends the whole launch.
[[noreturn]] void fail(Status status);

// Calls the function that precompiled.py has under `name`.
void call_python(const char* name, const intptr_t* arguments, int count);

template <class... Arguments>
void forward_to_python(const char* name, Arguments... arguments) {
    const intptr_t words[] = {(intptr_t)arguments...};
    call_python(name, words, sizeof...(arguments));
}

}  // namespace standin
