"""A run's folder: its files, its progress, and the lease that gives it one owner."""
