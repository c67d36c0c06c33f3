# A layer of experts in int4, with a scale and a zero for every 32 values.
operation: expert_layer
dtype: bfloat16
format: {name: int4, block: [1, 32], zeros: true}
tokens: 8
hidden: 256
intermediate: 192
experts: 16
top_k: 4
