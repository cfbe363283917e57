"""Weights in safetensors files, and what transformers and peft know about them. Neither is imported unless in use."""
