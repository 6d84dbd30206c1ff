# Ranks of one core each, on one machine. The figures are round guesses: enough to choose a layout, not to time it.
name: CPU
device: cpu
gpus_per_node: 1024
memory_gib: 64
matmul_tflops: 0.06
fp32_tflops: 0.06
attention_tflops: 0.03
memory_gbps: 10
node_gbps: 1
network_gbps: 1
node_latency_us: 200
network_latency_us: 200
