"""Planning a quantization: a scheme, a layout and a scale rule for each layer."""
