// Philox4x32-10, behind the calls to cuRAND that CuPy's Generator makes.
// The words and the uniforms follow cuRAND's. The normals are right in distribution, but are not its bits.
#pragma once

#include "standin/cuda.h"

struct curandStatePhilox4_32_10_t {
    uint32_t counter[4];
    uint32_t output[4];
    uint32_t key[2];
    uint32_t words_used;
    bool has_spare_normal;
    double spare_normal;
    char padding[8];
};
static_assert(sizeof(curandStatePhilox4_32_10_t) == 64, "CuPy allocates the states at cuRAND's size");

// curand.py refuses the other generators. One type for all three makes the build three times smaller.
typedef curandStatePhilox4_32_10_t curandState, curandStateMRG32k3a;

namespace standin {

inline void encrypt_counter(curandState* state) {
    uint32_t a = state->counter[0], b = state->counter[1], c = state->counter[2], d = state->counter[3];
    uint32_t low_key = state->key[0], high_key = state->key[1];
    for (int round = 0; round < 10; round++) {
        const uint64_t first = 0xD2511F53ull * a, second = 0xCD9E8D57ull * c;
        a = (second >> 32) ^ b ^ low_key;
        b = second;
        c = (first >> 32) ^ d ^ high_key;
        d = first;
        low_key += 0x9E3779B9;
        high_key += 0xBB67AE85;
    }
    const uint32_t words[] = {a, b, c, d};
    memcpy(state->output, words, sizeof words);
    state->words_used = 0;
}

}  // namespace standin

inline void curand_init(uint64_t seed, uint64_t subsequence, uint64_t offset, curandState* state) {
    assert(offset == 0);
    *state = {};
    state->key[0] = seed;
    state->key[1] = seed >> 32;
    state->counter[2] = subsequence;
    state->counter[3] = subsequence >> 32;
    standin::encrypt_counter(state);
}

inline uint32_t curand(curandState* state) {
    // Rubbish in place of a state must not lead outside it.
    const uint32_t word = state->output[state->words_used++ % 4];
    if (state->words_used % 4 == 0) {
        if (++state->counter[0] == 0) ++state->counter[1];
        standin::encrypt_counter(state);
    }
    return word;
}

// Both uniforms are in (0, 1].
inline float curand_uniform(curandState* state) { return curand(state) * 0x1p-32f + 0x1p-33f; }
inline double curand_uniform_double(curandState* state) { return (curand(state) + 1.0) * 0x1p-32; }

// The Box-Muller transform gives two normals at a time.
inline double curand_normal_double(curandState* state) {
    if (state->has_spare_normal) {
        state->has_spare_normal = false;
        return state->spare_normal;
    }
    const double radius = sqrt(-2 * log(curand_uniform_double(state)));
    const double angle = 2 * M_PI * curand_uniform_double(state);
    state->has_spare_normal = true;
    state->spare_normal = radius * cos(angle);
    return radius * sin(angle);
}

inline float curand_normal(curandState* state) { return curand_normal_double(state); }
