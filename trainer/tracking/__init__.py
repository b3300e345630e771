"""Sends logged steps to the console, TensorBoard and MLflow. metrics.jsonl stays the record."""
