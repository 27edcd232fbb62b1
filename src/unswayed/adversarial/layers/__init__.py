"""Layers with fixed weights, which give a search its logits and its input gradients."""
