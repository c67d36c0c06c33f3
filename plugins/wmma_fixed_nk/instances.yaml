# The instances of wmma_fixed_nk, which the build compiles. A list of targets or of a
# parameter's values expands to one instance for each combination. An id is family/target/name.
version: 1
instances:
  # CPU
  - family: wmma_fixed_nk
    target: cpu-avx512bf16
    name: "prefill-{mr}x{nr}"
    params: {core: packed, mr: 8, nr: 48, pipeline: v3, stream_rows: 32, dtypes: bfloat16}
    run_on_hardware: true
  - family: wmma_fixed_nk
    target: cpu-avx512
    name: "prefill-{mr}x{nr}"
    params: {core: packed, mr: 8, nr: 48, pipeline: v3, stream_rows: 32, dtypes: all}
    run_on_hardware: true
  - family: wmma_fixed_nk
    target: cpu-avx512
    name: "prefill-{mr}x{nr}"
    params: {core: packed, mr: 6, nr: 64, pipeline: v3, stream_rows: 32, dtypes: all}
    run_on_hardware: true
  - family: wmma_fixed_nk
    target: cpu-avx2
    name: "prefill-{mr}x{nr}"
    params: {core: packed, mr: 4, nr: 24, pipeline: v3, stream_rows: 32, dtypes: all}
    run_on_hardware: true
  - family: wmma_fixed_nk
    target: cpu-avx2
    name: "prefill-{mr}x{nr}"
    params: {core: packed, mr: 6, nr: 16, pipeline: v3, stream_rows: 32, dtypes: all}
    run_on_hardware: true
  - family: wmma_fixed_nk
    target: cpu-generic
    name: "prefill-{mr}x{nr}"
    params: {core: packed, mr: 4, nr: 12, pipeline: v1, stream_rows: 32, dtypes: all}
    run_on_hardware: true
  - family: wmma_fixed_nk
    target: cpu-avx512bf16
    name: "decode"
    params: {core: stream, dtypes: bfloat16}
    run_on_hardware: true
  - family: wmma_fixed_nk
    target: [cpu-avx512, cpu-avx2]
    name: "decode"
    params: {core: stream, dtypes: all}
    run_on_hardware: true

  # NVIDIA. docs/nvidia.md says what the parameters mean.
  - family: wmma_fixed_nk
    target: sm_90a
    name: "{consumers}-{tile_m}x{tile_n}x64-c{cluster}"
    params: {core: tma, tile_m: 256, tile_n: 128, stages: 4, consumers: share,
             cluster: [1, 2], blocks: 1, b_type: same}
    run_on_hardware: true
  - family: wmma_fixed_nk
    target: sm_90a
    name: "{consumers}-{tile_m}x{tile_n}x64-c{cluster}"
    params: {core: tma, tile_m: 192, tile_n: 128, stages: 4, consumers: alternate,
             cluster: 2, blocks: 1, b_type: same}
    run_on_hardware: true
  - family: wmma_fixed_nk
    target: sm_90a
    name: "decode-{tile_m}x{tile_n}x64"
    params: {core: tma, tile_m: 32, tile_n: 128, stages: 4, consumers: share,
             cluster: 1, blocks: 2, b_type: same}
    run_on_hardware: true
  - family: wmma_fixed_nk
    target: sm_90a
    name: "int8-{consumers}-{tile_m}x{tile_n}x64-c{cluster}"
    params: {core: tma, tile_m: 256, tile_n: 128, stages: 4, consumers: share,
             cluster: 2, blocks: 1, b_type: int8}
    run_on_hardware: true
  - family: wmma_fixed_nk
    target: sm_90a
    name: "int8-decode-{tile_m}x{tile_n}x64"
    params: {core: tma, tile_m: 32, tile_n: 128, stages: 7, consumers: share,
             cluster: 1, blocks: 2, b_type: int8}
    run_on_hardware: true
  - family: wmma_fixed_nk
    target: sm_90a
    name: "int8-decode-{tile_m}x{tile_n}x64"
    params: {core: tma, tile_m: 64, tile_n: 128, stages: 5, consumers: share,
             cluster: 1, blocks: 2, b_type: int8}
    run_on_hardware: true
  - family: wmma_fixed_nk
    target: sm_90a
    name: "gather-{tile_m}x{tile_n}"
    params: {core: gather, tile_m: 128, tile_n: 128, stages: 3, blocks: 2, dtypes: half}
    run_on_hardware: true
  - family: wmma_fixed_nk
    target: sm_90a
    name: "quantized-{consumers}-{tile_m}x{tile_n}x128-c{cluster}"
    params: {core: tma, tile_m: 128, tile_n: 256, stages: 3, consumers: share,
             cluster: 1, blocks: 1, b_type: quantized}
    run_on_hardware: true
  - family: wmma_fixed_nk
    target: sm_90a
    name: "quantized-{consumers}-{tile_m}x{tile_n}x128-c{cluster}"
    params: {core: tma, tile_m: 64, tile_n: 256, stages: 4, consumers: share,
             cluster: 1, blocks: 1, b_type: quantized}
    run_on_hardware: true
  - family: wmma_fixed_nk
    target: sm_90a
    name: "fp8-{consumers}-{tile_m}x{tile_n}x128-c{cluster}"
    params: {core: tma_fp8, tile_m: 160, tile_n: 128, stages: 4, consumers: share,
             cluster: 2, blocks: 1, b_type: fp8}
    run_on_hardware: true
  - family: wmma_fixed_nk
    target: sm_90a
    name: "fp8-{consumers}-{tile_m}x{tile_n}x128-c{cluster}"
    params: {core: tma_fp8, tile_m: 128, tile_n: 256, stages: 4, consumers: share,
             cluster: 2, blocks: 1, b_type: fp8}
    run_on_hardware: true
  - family: wmma_fixed_nk
    target: sm_90a
    name: "skinny-32x64"
    params: {core: skinny, stages: 4}
    run_on_hardware: true
  - family: wmma_fixed_nk
    target: sm_90a
    name: "dmma-128x128"
    params: {core: dmma, stages: 4}
    run_on_hardware: true
  - family: wmma_fixed_nk
    target: sm_90a
    name: "s8-{consumers}-{tile_m}x{tile_n}x128-c{cluster}"
    params: {core: tma_s8, tile_m: 192, tile_n: 128, stages: 4, consumers: alternate,
             cluster: 2, blocks: 1, b_type: same}
    run_on_hardware: true
  - family: wmma_fixed_nk
    target: sm_80
    name: "gather-{tile_m}x{tile_n}"
    params: {core: gather, tile_m: 64, tile_n: 64, stages: 3, blocks: 3, dtypes: all}
    run_on_hardware: true
  - family: wmma_fixed_nk
    target: sm_90a
    name: staged
    params: {core: staged}
    run_on_hardware: true

  # AMD. A CDNA wave has 64 lanes of 512 registers, and an RDNA wave has 32 lanes of 256.
  - family: wmma_fixed_nk
    target: [gfx90a, gfx942, gfx950]
    name: "prefill-{tile_m}x{tile_n}x{tile_k}"
    params: {core: triton, tile_m: 128, tile_n: 128, tile_k: 64, waves: 4, pipeline: v3, takes: aligned}
  - family: wmma_fixed_nk
    target: [gfx1100, gfx1201]
    name: "prefill-{tile_m}x{tile_n}x{tile_k}"
    params: {core: triton, tile_m: 128, tile_n: 128, tile_k: 32, waves: 8, pipeline: v3, takes: aligned}
  - family: wmma_fixed_nk
    target: [gfx90a, gfx942, gfx950, gfx1100, gfx1201]
    name: "decode-{tile_m}x{tile_n}x{tile_k}"
    params: {core: triton, tile_m: 16, tile_n: 128, tile_k: 64, waves: 4, pipeline: v3, takes: aligned}
  - family: wmma_fixed_nk
    target: [gfx90a, gfx942, gfx950, gfx1100, gfx1201]
    name: "any-{tile_m}x{tile_n}x{tile_k}"
    params: {core: triton, tile_m: 64, tile_n: 64, tile_k: 32, waves: 4, pipeline: v1, takes: all}
