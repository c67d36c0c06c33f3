# The instances of fused_moe, which the build compiles. A list of targets or of a
# parameter's values expands to one instance for each combination. An id is family/target/name.
version: 1
instances:
  # CPU
  - family: fused_moe
    target: cpu-avx512bf16
    name: "prefill-{mr}x{nr}"
    params: {core: packed, mr: 8, nr: 48, pipeline: v3, stream_rows: 32, dtypes: bfloat16}
    run_on_hardware: true
  - family: fused_moe
    target: cpu-avx512
    name: "prefill-{mr}x{nr}"
    params: {core: packed, mr: 8, nr: 48, pipeline: v3, stream_rows: 32, dtypes: all}
    run_on_hardware: true
  - family: fused_moe
    target: cpu-avx512
    name: "prefill-{mr}x{nr}"
    params: {core: packed, mr: 6, nr: 64, pipeline: v3, stream_rows: 32, dtypes: all}
    run_on_hardware: true
  - family: fused_moe
    target: cpu-avx2
    name: "prefill-{mr}x{nr}"
    params: {core: packed, mr: 4, nr: 24, pipeline: v3, stream_rows: 32, dtypes: all}
    run_on_hardware: true
  - family: fused_moe
    target: cpu-avx2
    name: "prefill-{mr}x{nr}"
    params: {core: packed, mr: 6, nr: 16, pipeline: v3, stream_rows: 32, dtypes: all}
    run_on_hardware: true
  - family: fused_moe
    target: cpu-generic
    name: "prefill-{mr}x{nr}"
    params: {core: packed, mr: 4, nr: 12, pipeline: v1, stream_rows: 32, dtypes: all}
    run_on_hardware: true
  - family: fused_moe
    target: cpu-avx512bf16
    name: "decode"
    params: {core: stream, dtypes: bfloat16}
    run_on_hardware: true
  - family: fused_moe
    target: [cpu-avx512, cpu-avx2]
    name: "decode"
    params: {core: stream, dtypes: all}
    run_on_hardware: true
