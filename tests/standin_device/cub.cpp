// Takes the place of the CUB routines that are compiled into CuPy. Each call goes to its namesake in cub.py.

#include <stddef.h>

#include "standin/runtime.h"

using standin::forward_to_python;
typedef struct CUstream_st* Stream;

void cub_device_reduce(void*, size_t&, void* in, void* out, int count, Stream stream, int operation, int type) {
    forward_to_python(__func__, stream, in, out, count, operation, type);
}

void cub_device_segmented_reduce(void*, size_t&, void* in, void* out, int segments, int length, Stream stream,
                                 int operation, int type) {
    forward_to_python(__func__, stream, in, out, segments, length, operation, type);
}

void cub_device_scan(void*, size_t&, void* in, void* out, int count, Stream stream, int operation, int type) {
    forward_to_python(__func__, stream, in, out, count, operation, type);
}

void cub_device_histogram_range(void*, size_t&, void* in, void* out, int edge_count, void* edges, size_t count,
                                Stream stream, int type) {
    forward_to_python(__func__, stream, in, out, edge_count, edges, count, type);
}

void cub_device_histogram_even(void*, size_t&, void* in, void* out, int edge_count, int lower, int upper, size_t count,
                               Stream stream, int type) {
    forward_to_python(__func__, stream, in, out, edge_count, lower, upper, count, type);
}

// CUB asks for one byte when it needs no workspace.
size_t cub_device_reduce_get_workspace_size(void*, void*, int, Stream, int, int) { return 1; }
size_t cub_device_segmented_reduce_get_workspace_size(void*, void*, int, int, Stream, int, int) { return 1; }
size_t cub_device_scan_get_workspace_size(void*, void*, int, Stream, int, int) { return 1; }
size_t cub_device_histogram_range_get_workspace_size(void*, void*, int, void*, size_t, Stream, int) { return 1; }
size_t cub_device_histogram_even_get_workspace_size(void*, void*, int, int, int, size_t, Stream, int) { return 1; }
