"""LoRA adapters: their files, and how they attach to a model."""
