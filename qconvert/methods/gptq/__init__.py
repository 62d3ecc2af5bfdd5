"""GPTQ (Frantar et al. 2022), a decoder layer at a time."""
