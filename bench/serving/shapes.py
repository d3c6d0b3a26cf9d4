"""The models' shapes, and the memory that every system gets for them."""

import json
from dataclasses import dataclass
from pathlib import Path

HEAD_SIZE = 128


@dataclass(frozen=True)
class Shape:
    name: str
    title: str
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    vocabulary: int
    document_tokens: int = 8192

    @property
    def token_bytes(self) -> int:
        return self.layers * 2 * self.kv_heads * HEAD_SIZE * 2

    @property
    def document_bytes(self) -> int:
        return self.document_tokens * self.token_bytes

    @property
    def gpu_kv_bytes(self) -> int:
        return 7 * self.document_bytes

    @property
    def host_kv_bytes(self) -> int:
        return 22 * self.document_bytes

    @property
    def weight_bytes(self) -> int:
        attention = 2 * (self.heads + self.kv_heads) * HEAD_SIZE
        layer = self.hidden * (attention + 3 * self.intermediate)
        return 2 * (self.layers * layer + 2 * self.vocabulary * self.hidden)

    def save_config(self, parent: Path) -> Path:
        """Returns the model's folder, which has no weights."""
        config = {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "dtype": "bfloat16",
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": HEAD_SIZE,
            "vocab_size": self.vocabulary,
            "max_position_embeddings": 131072,
            "rope_theta": 500000.0,
        }
        folder = parent / self.name
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        return folder


SHAPES = {
    shape.name: shape
    for shape in (
        Shape("8b", "Llama-3.1-8B", 32, 4096, 14336, 32, 8, 128256),
        Shape("70b-rank", "one of eight ranks of Llama-3.1-70B", 80, 8192, 3584, 8, 1, 16032),
        Shape("tiny", "a tiny model, to try the benchmark", 2, 256, 512, 2, 1, 1024, 512),
    )
}
