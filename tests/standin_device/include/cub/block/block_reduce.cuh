// The part of cub::BlockReduce that CuPy's reductions use. The real header needs a CUDA compiler.
#pragma once

#include "standin/cuda.h"

namespace cub {

template <class T, int THREADS>
class BlockReduce {
public:
    struct TempStorage {
        alignas(T) char bytes[THREADS * sizeof(T)];
    };

    explicit BlockReduce(TempStorage& storage) : partials(reinterpret_cast<T*>(storage.bytes)) {}

    // Only thread 0 gets the block's result.
    template <int ITEMS, class Operation>
    T Reduce(T (&items)[ITEMS], Operation operation) {
        const unsigned rank = standin::thread_rank();
        partials[rank] = reduce_in_pairs(items, ITEMS, operation);
        __syncthreads();
        return rank == 0 ? reduce_in_pairs(partials, THREADS, operation) : partials[rank];
    }

private:
    // A running total would round worse than a GPU's tree does.
    template <class Operation>
    static T reduce_in_pairs(const T* values, int count, Operation operation) {
        if (count == 1) return values[0];
        const int half = count / 2;
        return operation(reduce_in_pairs(values, half, operation),
                         reduce_in_pairs(values + half, count - half, operation));
    }

    T* partials;
};

}  // namespace cub
