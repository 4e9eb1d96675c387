// The part of cub::BlockLoad that CuPy's reductions use. The real header needs a CUDA compiler.
#pragma once

#include "standin/cuda.h"

namespace cub {

enum BlockLoadAlgorithm { BLOCK_LOAD_DIRECT };

template <class T, int THREADS, int ITEMS, BlockLoadAlgorithm = BLOCK_LOAD_DIRECT>
struct BlockLoad {
    struct TempStorage {};

    explicit BlockLoad(TempStorage&) {}

    template <class Iterator>
    void Load(Iterator tile, T (&items)[ITEMS], int tile_size, T padding) {
        for (int item = 0; item < ITEMS; item++) {
            const int index = standin::thread_rank() * ITEMS + item;
            items[item] = index < tile_size ? static_cast<T>(tile[index]) : padding;
        }
    }
};

}  // namespace cub
