# A whole layer of experts with gpt-oss's gate and biases.
operation: expert_layer
dtype: bfloat16
tokens: 48
hidden: 256
intermediate: 192
experts: 16
top_k: 4
activation: [gated, silu, interleaved, clamp, 7, alpha, 1.702, shift, 1]
biases: [up, down]
