"""The one kernel of CuPy's that does not run from its own source: the scan along an axis.

Its source works, but on short rows each thread waits at hundreds of barriers. A million values then take most of
a minute, against a tenth of a second for this twin.
"""

import re

_KERNEL = re.compile(
    r"(?P<signature>void cupy_inclusive_batch_scan_kernel\([^)]*\)).*temp\[index_block\] (?P<operator>[+*])=.*",
    re.DOTALL,
)
# A row is scanned in pieces of one block's length, which CuPy's next kernel joins.
_TWIN = r"""\g<signature> {
    if (blockIdx.x || threadIdx.x) return;
    for (ptrdiff_t row = 0; row < src.shape()[0]; row++) {
        for (ptrdiff_t column = 0; column < batch_size; column++) {
            const ptrdiff_t here[] = {row, column}, before[] = {row, column - 1};
            auto total = src[here];
            if (column % blockDim.x) total \g<operator>= dst[before];
            dst[here] = total;
        }
    }
}
"""


def with_twin(source: str) -> str:
    """Any other kernel's source comes back as it is."""
    return _KERNEL.sub(_TWIN, source)
