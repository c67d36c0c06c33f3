"""What ckreg and a plugin agree on: arguments, problems, families, instances and targets."""
