"""A logical weight, as a record of the stored tensors that make it up."""
