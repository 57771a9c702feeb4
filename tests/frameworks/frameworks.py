"""One tool loop in each agent framework. Each gives the final answer, and the usage of each turn."""

import asyncio
import os
from typing import NamedTuple

os.environ |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "OTEL_SDK_DISABLED": "true"}


class Usage(NamedTuple):
    prompt: int
    cached: int
    reply: int


def agents_sdk(url, instructions, task, tools, body):
    """Streams from the responses API."""
    import agents
    import openai

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
            agent = agents.Agent(
                name="assistant",
                instructions=instructions,
                model=agents.OpenAIResponsesModel("model", client),
                model_settings=agents.ModelSettings(temperature=0, extra_body=body),
                tools=[agents.function_tool(tool) for tool in tools],
            )
            result = agents.Runner.run_streamed(agent, task)
            async for _ in result.stream_events():
                pass
            return result

    result = asyncio.run(run())
    usages = [response.usage for response in result.raw_responses]
    return result.final_output, [
        Usage(usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens) for usage in usages
    ]


def pydantic_ai(url, instructions, task, tools, body):
    """Takes whole replies from the chat API."""
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel("model", provider=OpenAIProvider(base_url=f"{url}/v1", api_key="none"))
    agent = Agent(model, instructions=instructions, tools=tools, model_settings={"temperature": 0, "extra_body": body})
    result = agent.run_sync(task)
    usages = [message.usage for message in result.all_messages() if message.kind == "response"]
    return result.output, [Usage(usage.input_tokens, usage.cache_read_tokens, usage.output_tokens) for usage in usages]


def langgraph(url, instructions, task, tools, body):
    """Streams from the chat API."""
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    settings = {"temperature": 0, "extra_body": body, "streaming": True, "stream_usage": True, "max_retries": 0}
    model = ChatOpenAI(model="model", base_url=f"{url}/v1", api_key="none", **settings)
    graph = create_agent(model, tools, system_prompt=instructions)
    messages = graph.invoke({"messages": [("user", task)]}, {"recursion_limit": 24})["messages"]
    usages = [message.usage_metadata for message in messages if message.type == "ai"]
    return messages[-1].text, [
        Usage(usage["input_tokens"], usage["input_token_details"]["cache_read"], usage["output_tokens"])
        for usage in usages
    ]


ALL = [agents_sdk, pydantic_ai, langgraph]
