#!/usr/bin/env python3
"""Records what sentence-transformers computes for some texts, and has transformers write a tiny RoBERTa reranker.

usage: make_pooling_reference.py    (needs sentence-transformers)
"""

import json
from pathlib import Path

import sentence_transformers  # type: ignore[import-not-found]
import torch  # type: ignore[import-not-found]
import transformers  # type: ignore[import-not-found]

CRATES = Path(__file__).parents[1] / "crates"
EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "When does the ferry leave?"
TEXTS = ["The ferry leaves at nine.", "", "Ça coûte 12 € à Zürich. 渡し船", "The market opens at six. " * 100]


def write_real() -> None:
    embeddings = sentence_transformers.SentenceTransformer(EMBEDDER).encode(TEXTS)
    scores = sentence_transformers.CrossEncoder(RERANKER).predict([(QUERY, text) for text in TEXTS])
    rounded = [[round(float(number), 4) for number in row] for row in [*embeddings, scores]]
    reference = {"query": QUERY, "texts": TEXTS, "embeddings": rounded[:-1], "scores": rounded[-1]}
    (CRATES / "kvloom/tests/data/pooling.json").write_text(json.dumps(reference, separators=(",", ":")) + "\n")


def write_tiny() -> None:
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.XLMRobertaConfig(
        vocab_size=40, max_position_embeddings=66, type_vocab_size=1, num_labels=1, **sizes
    )
    model = transformers.XLMRobertaForSequenceClassification(config).eval().requires_grad_(False)
    for weights in model.parameters():
        weights.copy_((weights + 0.2 * torch.randn_like(weights)).bfloat16())
    inputs = [torch.randint(3, 40, (length,)).tolist() for length in [1, 5, 17, 33, 64]]
    scores = [model(torch.tensor([tokens])).logits.sigmoid().item() for tokens in inputs]
    folder = CRATES / "model/tests/data/roberta"
    model.bfloat16().save_pretrained(folder)
    (folder / "expected.json").write_text(json.dumps(list(zip(inputs, scores, strict=True))) + "\n")


if __name__ == "__main__":
    write_real()
    write_tiny()
