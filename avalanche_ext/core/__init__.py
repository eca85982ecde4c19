"""The methods' maths, on plain tensors. Private."""
