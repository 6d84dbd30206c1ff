# Eight A100 80 GB SXM with NVLink, and a 200 Gb/s port for each. Nothing here is measured: the rates are 80-90% of the
# data sheet's, and attention's is 60% of its matmul rate.
name: A100
gpus_per_node: 8
memory_gib: 79.2
matmul_tflops: 260
fp32_tflops: 17
attention_tflops: 190
memory_gbps: 1750
node_gbps: 240
network_gbps: 22
