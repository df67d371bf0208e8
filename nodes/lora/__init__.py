"""Reads, checks and applies LoRAs, and merges a change of LoRA into a loaded model."""
