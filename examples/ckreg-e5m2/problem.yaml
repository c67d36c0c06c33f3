operation: grouped_gemm
dtype: {a: float8_e5m2, e: float32}
m: [40, 7]
n: 96
k: 200
epilogue: [softsign]
