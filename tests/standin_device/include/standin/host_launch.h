// What `kernel<<<blocks, threads, 0, stream>>>(arguments)` becomes in CuPy's precompiled code: see curand.py.
#pragma once

#include "cuda.h"

typedef struct CUstream_st* cudaStream_t;

namespace standin {

template <class Call>
void run_call(Call call) {
    call();
}

// `call` has captured the arguments by value, so it serves as the only argument of a kernel.
template <class Call>
void launch(const char* name, int blocks, int threads, cudaStream_t stream, Call call) {
    const void* arguments[] = {&call};
    const Kernel* kernel = &Description<&run_call<Call>>::kernel;
    forward_to_python("launch_from_host", name, kernel, blocks, threads, stream, arguments);
}

}  // namespace standin
