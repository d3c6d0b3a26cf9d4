"""What the connectors for vLLM, SGLang and transformers have in common.

Nothing here imports an engine. It is not a stable interface: other programs use `kvdepot.Client`.
"""
