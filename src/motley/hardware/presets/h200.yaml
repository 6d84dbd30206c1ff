# Eight H200 SXM with NVLink, and a 400 Gb/s port for each. The card's rates are measured; the links' are not.
name: H200
fp8: true
gpus_per_node: 8
memory_gib: 139.8
matmul_tflops: 663
fp32_tflops: 50
attention_tflops: 364
memory_gbps: 4300
node_gbps: 360
network_gbps: 45
