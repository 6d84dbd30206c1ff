"""Any other published vision-language model: transformers runs its forward pass on its own processor's outputs."""
