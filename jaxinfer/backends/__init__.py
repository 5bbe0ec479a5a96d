"""What runs each op on each kind of device, and the one place that chooses."""
