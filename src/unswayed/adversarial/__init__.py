"""Perturbed inputs: threats, attacks, training objectives and evaluation."""
