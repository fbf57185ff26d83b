"""What would let a pending pod, or its group, start."""
