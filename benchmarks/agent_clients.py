"""Chat, a tool loop and structured output through four client libraries: python benchmarks/agent_clients.py BASE_URL

Each is at its defaults, with tracing off, and is given only the base URL. It needs openai, openai-agents, pydantic-ai
and langchain-openai, and not lowprec. benchmarks.agents runs it against a model that always knows what to say.
"""

import asyncio
import json
import os
import sys

os.environ |= {"OPENAI_BASE_URL": sys.argv[1], "OPENAI_API_KEY": "unused", "NO_PROXY": "127.0.0.1"}
os.environ |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false"}

import agents
import langchain.agents
import openai
import pydantic
import pydantic_ai
from langchain_openai import ChatOpenAI

QUESTION = "How warm is Oslo?"


class Weather(pydantic.BaseModel):
    degrees: int


def temperature(city: str) -> str:
    """How warm a city is."""
    return "seventeen" if city == "Oslo" else "unknown"


def with_openai(tools, typed):
    client, items = openai.OpenAI(), [{"role": "user", "content": QUESTION}]
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    keys = {"tools": [{"type": "function", "name": "temperature", "parameters": parameters}]} if tools else {}
    keys |= {"text_format": Weather} if typed else {}
    for _ in range(3):
        response = client.responses.parse(model="any", input=items, **keys)
        if not (calls := [item for item in response.output if item.type == "function_call"]):
            return response.output_parsed if typed else response.output_text
        for call in calls:
            result = temperature(**json.loads(call.arguments))
            items += [call, {"type": "function_call_output", "call_id": call.call_id, "output": result}]
    return None


def _agent(tools, typed):
    return agents.Agent("a", tools=list(map(agents.function_tool, tools)), output_type=Weather if typed else None)


def with_agents_sdk(tools, typed):
    return agents.Runner.run_sync(_agent(tools, typed), QUESTION).final_output


def with_agents_sdk_streaming(tools, typed):
    async def run():
        result = agents.Runner.run_streamed(_agent(tools, typed), QUESTION)
        async for _ in result.stream_events():
            pass
        return result.final_output

    return asyncio.get_event_loop().run_until_complete(run())


def with_pydantic_ai(tools, typed):
    return pydantic_ai.Agent("openai:any", tools=tools, output_type=Weather if typed else str).run_sync(QUESTION).output


def with_pydantic_ai_streaming_natively(tools, typed):
    agent = pydantic_ai.Agent(
        "openai:any", tools=tools, output_type=pydantic_ai.NativeOutput(Weather) if typed else str
    )
    return agent.run_stream_sync(QUESTION).get_output()


def with_langchain(tools, typed, **keys):
    model = ChatOpenAI(model="any", **keys)
    if typed and not tools:
        return model.with_structured_output(Weather).invoke(QUESTION)
    agent = langchain.agents.create_agent(model, tools, response_format=Weather if typed else None)
    state = agent.invoke({"messages": [{"role": "user", "content": QUESTION}]})
    return state["structured_response"] if typed else state["messages"][-1].text


def with_langchain_streaming_responses(tools, typed):
    return with_langchain(tools, typed, use_responses_api=True, streaming=True)


def main():
    cases = {  # the tools, whether the output is typed, and what must come back
        "Chat": ([], False, "0 degrees"),
        "Tool loop": ([temperature], False, "17 degrees"),
        "Structured output": ([], True, Weather(degrees=0)),
        "Both": ([temperature], True, Weather(degrees=17)),
    }
    failures = []
    print(f"| Client | {' | '.join(cases)} |\n|---|{'---|' * len(cases)}")
    for name, ask in [(name, ask) for name, ask in globals().items() if name.startswith("with_")]:
        row = []
        for case, (tools, typed, expected) in cases.items():
            try:
                got = ask(tools, typed)
            except Exception as error:
                got = error
            row.append("works" if got == expected else "fails")
            failures += [] if got == expected else [f"{name}, {case}: {got!r:.500}"]
        print(f"| {name.removeprefix('with_').replace('_', ' ')} | {' | '.join(row)} |", flush=True)
    if failures:
        raise SystemExit("\n".join(failures))


if __name__ == "__main__":
    main()
