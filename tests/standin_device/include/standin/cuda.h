// The CUDA C++ that NVRTC has built in, for g++. A kernel that uses more than this fails to build.
#pragma once

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernel.h"
#include "runtime.h"

#define __CUDACC_VER_MAJOR__ 13

// Keywords

#define __global__
#define __device__
#define __host__
#define __constant__
#define __shared__ static  // blocks run one at a time
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

#undef assert
#define assert(condition) ((condition) ? void() : standin::fail(standin::ASSERT))
inline void __trap() { standin::fail(standin::LAUNCH_FAILURE); }

// Arithmetic

namespace standin {

template <class A, class B>
using CommonNumber = std::enable_if_t<std::is_arithmetic_v<A> && std::is_arithmetic_v<B>, decltype(A() + B())>;

template <class To, class From>
To bit_cast(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

}  // namespace standin

// Like fmin and fmax, these prefer a number to a NaN.
template <class A, class B>
standin::CommonNumber<A, B> min(A a, B b) {
    return b < a || a != a ? b : a;
}

template <class A, class B>
standin::CommonNumber<A, B> max(A a, B b) {
    return b > a || a != a ? b : a;
}

inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }

inline float __int_as_float(int bits) { return standin::bit_cast<float>(bits); }
inline float __uint_as_float(unsigned bits) { return standin::bit_cast<float>(bits); }
inline double __longlong_as_double(long long bits) { return standin::bit_cast<double>(bits); }
inline int __float_as_int(float x) { return standin::bit_cast<int>(x); }
inline unsigned __float_as_uint(float x) { return standin::bit_cast<unsigned>(x); }
inline long long __double_as_longlong(double x) { return standin::bit_cast<long long>(x); }

inline int __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __clzll(unsigned long long bits) { return bits ? __builtin_clzll(bits) : 64; }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __popcll(unsigned long long bits) { return __builtin_popcountll(bits); }

// Memory. A thread is interrupted only where it waits, so plain code is atomic and needs no fence.

template <class T>
T __ldg(const T* address) {
    return *address;
}

inline void __threadfence() {}
inline void __threadfence_block() {}

// CuPy adds templates of its own for float16, so these take only the built-in numbers.
#define STANDIN_ATOMIC(name, updated)                                          \
    template <class T, class U>                                                \
    std::enable_if_t<std::is_arithmetic_v<T>, T> name(T* address, U operand) { \
        const T old = *address, value = operand;                               \
        *address = updated;                                                    \
        return old;                                                            \
    }

STANDIN_ATOMIC(atomicAdd, old + value)
STANDIN_ATOMIC(atomicSub, old - value)
STANDIN_ATOMIC(atomicExch, value)
STANDIN_ATOMIC(atomicMin, min(old, value))
STANDIN_ATOMIC(atomicMax, max(old, value))
STANDIN_ATOMIC(atomicAnd, old & value)
STANDIN_ATOMIC(atomicOr, old | value)
STANDIN_ATOMIC(atomicXor, old ^ value)

template <class T, class U, class V>
T atomicCAS(T* address, U expected, V desired) {
    const T old = *address;
    if (old == T(expected)) *address = desired;
    return old;
}

// Barriers and shuffles. They ignore the mask, and wait for every thread that has not returned.

inline void __syncthreads() { standin::wait_for_block(); }
inline void __syncwarp(unsigned mask = ~0u) { standin::wait_for_warp(); }

namespace standin {

// `width` cuts a warp into groups. A thread whose source is outside its group keeps its own value.
template <class T>
T shuffle(T value, int source_in_group, int width) {
    static_assert(sizeof(T) <= 16);
    const bool is_inside = 0 <= source_in_group && source_in_group < width;
    exchange_in_warp(&value, sizeof value, is_inside ? lane() / width * width + source_in_group : lane());
    return value;
}

}  // namespace standin

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = warpSize) {
    return standin::shuffle(value, source & (width - 1), width);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, int distance, int width = warpSize) {
    return standin::shuffle(value, standin::lane() % width - distance, width);
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, int distance, int width = warpSize) {
    return standin::shuffle(value, standin::lane() % width + distance, width);
}

// Unlike the others, this one may read from an earlier group.
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits, int width = warpSize) {
    const int own = standin::lane(), source = own ^ bits;
    return standin::shuffle(value, source / width <= own / width ? source : own, warpSize);
}
