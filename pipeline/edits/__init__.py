"""The four algorithms that change a model that is already quantized."""
