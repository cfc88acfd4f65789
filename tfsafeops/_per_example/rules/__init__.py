"""For each kind of op, how its cotangent becomes a form of its input's gradients."""
