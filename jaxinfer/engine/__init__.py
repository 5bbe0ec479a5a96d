"""The plan, run, record loop behind `LLM`. Not part of the public interface."""
