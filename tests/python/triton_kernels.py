"""Small Triton kernels whose PTX test_tensor_memory.py interprets. Triton compiles for Blackwell without a GPU."""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def matrix(pointer, rows: tl.constexpr, columns: tl.constexpr):
    return pointer + tl.arange(0, rows)[:, None] * columns + tl.arange(0, columns)[None, :]


@triton.jit
def attend(q, k, v, out, keys: tl.constexpr, dim: tl.constexpr):
    """Attention's two products with no softmax between them. In 16 bits, the second takes A from tensor memory."""
    queries = tl.load(matrix(q, 128, dim))
    weights = tl.dot(queries, tl.trans(tl.load(matrix(k, keys, dim)))).to(queries.dtype)
    tl.store(matrix(out, 128, dim), tl.dot(weights, tl.load(matrix(v, keys, dim))))


@triton.jit
def multiply(a, b, out, n: tl.constexpr, k: tl.constexpr):
    tl.store(matrix(out, 128, n), tl.dot(tl.load(matrix(a, 128, k)), tl.trans(tl.load(matrix(b, n, k)))))


@triton.jit
def multiply_scaled(
    a, b, a_scales, b_scales, out, m: tl.constexpr, n: tl.constexpr, row_bytes: tl.constexpr, codes: tl.constexpr
):
    blocks: tl.constexpr = row_bytes // (32 if codes == "e4m3" else 8)
    left, right = tl.load(matrix(a, m, row_bytes)), tl.trans(tl.load(matrix(b, n, row_bytes)))
    of_rows, of_columns = tl.load(matrix(a_scales, m, blocks)), tl.load(matrix(b_scales, n, blocks))
    tl.store(matrix(out, m, n), tl.dot_scaled(left, of_rows, codes, right, of_columns, codes))


def compile_for(capability, kernel, pointees, **constants):
    """The PTX and the bytes of shared memory, for four warps."""
    types = [f"*{pointee}" for pointee in (*pointees, "fp32")]
    signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(len(types))}
    source = ASTSource(kernel, signature, constants, aligned)
    compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32), options={"num_warps": 4})
    return compiled.asm["ptx"], compiled.metadata.shared
