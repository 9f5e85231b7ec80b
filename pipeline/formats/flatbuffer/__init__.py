"""Reads and writes `.circle` and `.tflite` files."""
