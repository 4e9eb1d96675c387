// Describes a kernel to Python, which has only a launch's untyped pointers. launch.py mirrors these structs.
#pragma once

#include <type_traits>
#include <utility>

template <typename T, int ndim, bool is_contiguous, bool has_32_bit_index>
class CArray;

namespace standin {

struct Parameter {
    unsigned size;
    char kind;  // NumPy's letter for a number, 'P' if its first word is an address, or else 'V'
};

struct Kernel {
    void (*run_thread)(void** arguments);
    const Parameter* parameters;
    unsigned parameter_count;
};

template <class T>
constexpr char kind_of = std::is_pointer_v<T>          ? 'P'
                         : std::is_same_v<T, bool>     ? 'b'
                         : std::is_floating_point_v<T> ? 'f'
                         : std::is_signed_v<T>         ? 'i'
                         : std::is_unsigned_v<T>       ? 'u'
                                                       : 'V';

template <class T, int ndim, bool is_contiguous, bool has_32_bit_index>
constexpr char kind_of<CArray<T, ndim, is_contiguous, has_32_bit_index>> = 'P';

template <auto function, class Signature = decltype(function)>
struct Description;

template <auto function, class... Parameters>
struct Description<function, void (*)(Parameters...)> {
    template <std::size_t... index>
    static void call(void** arguments, std::index_sequence<index...>) {
        function(*static_cast<Parameters*>(arguments[index])...);
    }

    static void run_thread(void** arguments) { call(arguments, std::index_sequence_for<Parameters...>()); }

    // The last entry is spare, since an array may not be empty.
    static constexpr Parameter parameters[] = {{sizeof(Parameters), kind_of<Parameters>}..., {}};
    static constexpr Kernel kernel = {run_thread, parameters, sizeof...(Parameters)};
};

}  // namespace standin

#define STANDIN_EXPORT_KERNEL(name, ...)                                                       \
    extern "C" __attribute__((externally_visible)) const standin::Kernel standin_kernel_##name = \
        standin::Description<&__VA_ARGS__>::kernel;
