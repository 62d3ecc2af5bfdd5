"""Steps that change a weight before it is quantized."""
