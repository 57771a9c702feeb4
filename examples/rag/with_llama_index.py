#!/usr/bin/env python3
"""Index a small library with LlamaIndex and ask it questions, with one kvloom server for all three models.

pip install llama-index-core llama-index-llms-openai-like llama-index-embeddings-openai-like
kvloom serve HuggingFaceTB/SmolLM2-360M-Instruct sentence-transformers/all-MiniLM-L6-v2 \\
    cross-encoder/ms-marco-MiniLM-L6-v2 --auto-spans '\\n\\n' --warm-spans
"""

import argparse
import time
from typing import Any

from llama_index.core import Document, VectorStoreIndex  # type: ignore[import-not-found]
from llama_index.core.postprocessor.types import BaseNodePostprocessor  # type: ignore[import-not-found]
from llama_index.embeddings.openai_like import OpenAILikeEmbedding  # type: ignore[import-not-found]
from llama_index.llms.openai_like import OpenAILike  # type: ignore[import-not-found]
from rag import LIBRARY, post

# A request with an empty model name goes to the server's first model that serves its route.
ANY_MODEL = ""


class Rerank(BaseNodePostprocessor):  # type: ignore[misc]
    url: str

    def _postprocess_nodes(self, nodes: list[Any], query_bundle: Any = None) -> list[Any]:
        body = {"query": query_bundle.query_str, "documents": [node.get_content() for node in nodes], "top_n": 4}
        return [nodes[result["index"]] for result in post(f"{self.url}/v1/rerank", body)["results"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", nargs="*", default=[entry["questions"][0]["question"] for entry in LIBRARY[::3]])
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    arguments = parser.parse_args()
    server = {"api_base": f"{arguments.url}/v1", "api_key": "none"}
    embedder = OpenAILikeEmbedding(model_name=ANY_MODEL, **server)
    llm = OpenAILike(model=ANY_MODEL, is_chat_model=True, temperature=0, max_tokens=40, **server)

    index = VectorStoreIndex.from_documents([Document(text=entry["text"]) for entry in LIBRARY], embed_model=embedder)
    engine = index.as_query_engine(llm=llm, similarity_top_k=8, node_postprocessors=[Rerank(url=arguments.url)])
    for question in arguments.questions:
        began = time.monotonic()
        print(f"{question}\n  {engine.query(question)}\n  [{time.monotonic() - began:.1f} s]")


if __name__ == "__main__":
    main()
