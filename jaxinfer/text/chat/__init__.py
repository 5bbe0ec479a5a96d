"""From messages to a prompt, through the model's chat template."""
