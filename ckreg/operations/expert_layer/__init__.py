"""A whole layer of experts, from the routing to the summed result."""
