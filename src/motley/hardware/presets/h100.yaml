# Eight H100 SXM with NVLink, and a 400 Gb/s port for each. It has the H200's processor, and is given its rates.
like: h200
name: H100
memory_gib: 79.2
memory_gbps: 3000
