"""The methods' maths and stored state, in torch alone. Private."""
