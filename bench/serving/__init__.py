"""The serving benchmark: real `vllm serve` with and without each offloader. See docs/serving.md."""
