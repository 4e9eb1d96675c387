"""Replacements for `cupy_backends.cuda.libs.cublas`: only the product of two matrices, in NumPy."""

import numpy as np

from .context import current
from .launch import enqueue_on_current_stream
from .memory import raw_bytes

CONSTANTS = {
    "CUBLAS_COMPUTE_32F": 68,
    "CUBLAS_COMPUTE_32F_PEDANTIC": 69,
    "CUBLAS_COMPUTE_64F": 70,
    "CUBLAS_COMPUTE_64F_PEDANTIC": 71,
    "CUBLAS_COMPUTE_32F_FAST_TF32": 77,
    "CUBLAS_GEMM_DEFAULT": -1,
    "CUBLAS_GEMM_DEFAULT_TENSOR_OP": 99,
}
DTYPES = {0: "f4", 1: "f8", 2: "f2", 4: "c8", 5: "c16"}  # by cudaDataType
AS_IT_IS, TRANSPOSED, CONJUGATE_TRANSPOSED = range(3)


def create():
    return 1


def destroy(handle):
    """A handle holds nothing."""


def gemmEx(handle, op_a, op_b, m, n, k, alpha, a, a_type, lda, b, b_type, ldb, beta, c, c_type, ldc, compute, algo):
    """C = alpha op(A) op(B) + beta C, where op(A) is m by k and op(B) is k by n."""
    precision = np.promote_types(DTYPES[c_type], "f4")
    alpha, beta = (raw_bytes(address, precision.itemsize).view(precision)[0] for address in (alpha, beta))

    @np.errstate(all="ignore")
    def effect():
        left, right = _operand(a, m, k, a_type, lda, op_a), _operand(b, k, n, b_type, ldb, op_b)
        product = alpha * np.matmul(left, right, dtype=precision)
        target = _matrix(c, m, n, c_type, ldc)
        target[...] = product + beta * target if beta else product

    enqueue_on_current_stream("cublas_gemm", effect)


def _operand(address, rows, columns, data_type, leading, operation):
    if operation == AS_IT_IS:
        return _matrix(address, rows, columns, data_type, leading)
    transposed = _matrix(address, columns, rows, data_type, leading).T
    return transposed.conj() if operation == CONJUGATE_TRANSPOSED else transposed


def _matrix(address, rows, columns, data_type, leading):
    """cuBLAS stores a matrix by columns, which start `leading` elements apart."""
    elements = current().memory.array(address, (columns - 1) * leading + rows, DTYPES[data_type])
    return np.ndarray((rows, columns), elements.dtype, elements, 0, (elements.itemsize, leading * elements.itemsize))
