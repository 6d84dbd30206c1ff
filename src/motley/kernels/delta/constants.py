"""What the delta rule's versions agree on."""

NORM_EPS = 1e-6
TRITON_HEAD_DIM = 128  # of the keys and the values that the kernels take, as all published models have them
TRITON_FACTORS = 8  # that they keep for each token and head
