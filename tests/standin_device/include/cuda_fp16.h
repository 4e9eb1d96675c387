// IEEE half precision, in place of the toolkit's header. Arithmetic goes through float.
#pragma once

#include "standin/cuda.h"

struct __half_raw {
    unsigned short x;
};

class __half {
public:
    __half() = default;
    __half(__half_raw raw) : bits(raw.x) {}

    template <class T, class = std::enable_if_t<std::is_arithmetic_v<T>>>
    __half(T value) : bits((signbit(double(value)) ? SIGN : 0) | nearest(fabs(double(value)))) {}

    operator __half_raw() const { return {bits}; }

    operator float() const {
        const int exponent = (bits & EXPONENT) >> 10, fraction = bits & FRACTION;
        const float magnitude = exponent == 31  ? (fraction ? NAN : INFINITY)
                                : exponent == 0 ? ldexpf(fraction, -24)
                                                : ldexpf(1024 + fraction, exponent - 25);
        return bits & SIGN ? -magnitude : magnitude;
    }

private:
    static constexpr unsigned short SIGN = 0x8000, EXPONENT = 0x7c00, FRACTION = 0x03ff;

    static unsigned short nearest(double magnitude) {
        if (isnan(magnitude)) return EXPONENT | FRACTION;
        if (magnitude >= 65520) return EXPONENT;
        const int exponent = max(ilogb(magnitude), -14);
        // The significand's leading one adds to the exponent, and so does a carry from rounding.
        return ((exponent + 14) << 10) + int(rint(ldexp(magnitude, 10 - exponent)));
    }

    unsigned short bits;
};
typedef __half half;

inline __half __float2half(float value) { return value; }
inline __half __float2half_rn(float value) { return value; }
inline float __half2float(__half value) { return value; }
inline unsigned short __half_as_ushort(__half value) { return standin::bit_cast<unsigned short>(value); }
inline __half __ushort_as_half(unsigned short bits) { return __half_raw{bits}; }
