"""The heads, one in each file and named after it. `base.Head` is what they have in common."""
