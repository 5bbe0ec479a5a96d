"""What scripts/gpu_compile_report.py compiles for a card, and its readers of the result."""
