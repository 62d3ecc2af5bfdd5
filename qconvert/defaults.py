"""The defaults of options. The commands' help, the functions and the reports all take them from here."""

DEVICE = "auto"
METHOD = "rtn"
SEED = 0
TENSOR_PARALLEL = 1

# How many tokens the model runs: for `calibrate`, for `--logits`, and for a `--method` that runs it.
CALIBRATE_TOKENS = 8192
LOGITS_TOKENS = 8192
METHOD_TOKENS = 32768
