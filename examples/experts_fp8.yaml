# Experts' products in fp8: a scale for each 128 x 128 of the weights, and each 128 of a token.
operation: grouped_gemm_fixed_nk
dtype: bfloat16
format: fp8
a_format: {name: fp8, block: [1, 128]}
m: [39, 0, 41, 51]
n: 512
k: 384
