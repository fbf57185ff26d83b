"""Opening room for a unit by moving other pods: finding a plan, and seeing it through."""
