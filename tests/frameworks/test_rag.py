"""The default prompts of LlamaIndex, LangChain and Haystack, through their own clients, against `--auto-spans`.

They run only with KVLOOM_FRAMEWORKS=1, in an environment with this folder's requirements.
"""

import json
import os
import subprocess
import sys

import pytest
from programs import MODEL, ROOT, Program, fetch, total

pytestmark = pytest.mark.skipif(not os.environ.get("KVLOOM_FRAMEWORKS"), reason="set KVLOOM_FRAMEWORKS=1")
os.environ["HAYSTACK_TELEMETRY_ENABLED"] = "False"

LIBRARY = json.loads((ROOT / "examples/rag/library.json").read_text())
TEXTS = [entry["text"] for entry in LIBRARY[:4]]
MODELS = [MODEL, "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"]


def llama_index(mode):
    def ask(url, texts, question):
        from llama_index.core import Settings, chat_engine, query_engine, retrievers, schema
        from llama_index.llms.openai_like import OpenAILike

        class Given(retrievers.BaseRetriever):
            def _retrieve(self, _):
                nodes = (schema.TextNode(text=text, metadata={"file_path": f"/{text[:6]}.txt"}) for text in texts)
                return [schema.NodeWithScore(node=node) for node in nodes]

        Settings.llm = OpenAILike(model=MODEL, api_base=url, api_key="-", is_chat_model=mode != "text", max_tokens=2)
        if mode in ["query", "text"]:
            query_engine.RetrieverQueryEngine.from_args(Given()).query(question)
        else:
            getattr(chat_engine, mode).from_defaults(Given()).chat(question)

    return ask


def langchain(client):
    def ask(url, texts, question):
        import langchain_openai
        from langchain_classic.chains.question_answering import load_qa_chain
        from langchain_core.documents import Document

        llm = getattr(langchain_openai, client)(model=MODEL, base_url=url, api_key="-", max_tokens=2)
        load_qa_chain(llm).invoke({"input_documents": list(map(Document, texts)), "question": question})

    return ask


def haystack(loop):
    """Haystack has no default prompt, and its tutorials write the loop in these ways."""

    def ask(url, texts, question):
        from haystack import Document
        from haystack.components.builders import ChatPromptBuilder
        from haystack.components.generators.chat import OpenAIChatGenerator
        from haystack.dataclasses import ChatMessage
        from haystack.utils import Secret

        template = "Answer from the given information.\n\nContext:\n" + loop + "\nQuestion: {{ question }}\nAnswer:"
        builder = ChatPromptBuilder([ChatMessage.from_user(template)], required_variables="*")
        prompt = builder.run(documents=[Document(content=text) for text in texts], question=question)["prompt"]
        generator = OpenAIChatGenerator(Secret.from_token("-"), MODEL, api_base_url=url)
        generator.run(prompt, generation_kwargs={"max_tokens": 2})

    return ask


ASKERS = {
    **{mode: llama_index(mode) for mode in ["query", "text", "ContextChatEngine", "CondensePlusContextChatEngine"]},
    **{client: langchain(client) for client in ["ChatOpenAI", "OpenAI"]},
    "indented": haystack("{% for one in documents %}\n    {{ one.content }}\n{% endfor %}\n"),
    "numbered": haystack("{% for one in documents %}Document[{{ loop.index }}]: {{ one.content }}\n{% endfor %}"),
}


@pytest.mark.parametrize("name", ASKERS)
def test_documents_in_a_new_order_are_reused(binary, name):
    with Program(binary, "serve", MODEL, "--auto-spans", r"\n\n", "--port=0") as server:
        url = server.url
        tokens = sum(json.loads(fetch(f"{url}/tokenize", {"prompt": text}).text)["count"] for text in TEXTS)
        ASKERS[name](f"{url}/v1", TEXTS, "Who built the mill?")
        ASKERS[name](f"{url}/v1", TEXTS[::-1], "When was the flood?")
        page = fetch(f"{url}/metrics").text
        repaired, cached = total(page, r"kvloom_\w*repaired\w*_total"), total(page, "vllm:prefix_cache_hits_total")
        # Each request repairs a fifth of its spans, so this says that the spans are the documents, whole.
        assert repaired == 2 * (tokens // 5)
        assert cached >= tokens - tokens // 5 - 1


def test_the_example_answers_from_one_server(binary):
    with Program(binary, "serve", *MODELS, "--auto-spans", r"\n\n", "--warm-spans", "--port=0") as server:
        command = [
            sys.executable,
            ROOT / "examples/rag/with_llama_index.py",
            "--url",
            server.url,
            "Who built Harlow Mill?",
        ]
        assert "Josiah Crane" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
