"""Agent libraries with their default settings: each is told only the server and the model."""

import asyncio

from pydantic import BaseModel

KEY = "unused"
INSTRUCTIONS = "Be brief. /no_think"  # SmolLM3's switch; on a CPU its thoughts take minutes
QUESTION = "Use the tool to get the temperature in Oslo."
STATEMENT = "It is 37 degrees in Oslo."
DEGREES = 37  # too warm for Oslo, so only the tool's result can put it in an answer
ATTEMPTS = 3  # the default temperature is 1, at which a small model sometimes ignores its tool

cities_asked = []


class Weather(BaseModel):
    """The temperature in a city."""

    city: str
    degrees: int


def get_temperature(city: str) -> str:
    """Get the temperature in a city."""
    cities_asked.append(city)
    return f"{DEGREES} degrees"


def until_right(label, ask, calls):
    """Call `ask` until its answer is right, and came through the tool if it `calls`.

    Only a wrong answer is tried again. An error of the client or of the server is raised.
    """
    answers = []
    for attempt in range(1, ATTEMPTS + 1):
        cities_asked.clear()
        answers.append(answer := ask())
        called = any("Oslo" in city for city in cities_asked)
        if str(DEGREES) in str(answer) and called == calls:
            return f"\n         {label}, attempt {attempt}: {answer!r}"
    raise AssertionError(f"{label}: the model answered {answers}")


def agents_sdk(url, model):
    from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool
    from openai import AsyncOpenAI

    def agent(**settings):
        chat = OpenAIChatCompletionsModel(model, AsyncOpenAI(base_url=url, api_key=KEY))
        return Agent("Assistant", instructions=INSTRUCTIONS, model=chat, **settings)

    tools = [function_tool(get_temperature)]

    def whole():
        return asyncio.run(Runner.run(agent(tools=tools), QUESTION)).final_output

    async def streamed():
        run = Runner.run_streamed(agent(tools=tools), QUESTION)
        assert [event async for event in run.stream_events()]
        return run.final_output

    def typed():
        return asyncio.run(Runner.run(agent(output_type=Weather), STATEMENT)).final_output

    return (
        until_right("tool", whole, calls=True)
        + until_right("tool, streamed", lambda: asyncio.run(streamed()), calls=True)
        + until_right("typed output", typed, calls=False)
    )


def pydantic_ai(url, model):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    def typed():
        chat = OpenAIChatModel(model, provider=OpenAIProvider(base_url=url, api_key=KEY))
        agent = Agent(chat, instructions=INSTRUCTIONS, tools=[get_temperature], output_type=Weather)
        return asyncio.run(agent.run(QUESTION)).output

    return until_right("tool and typed output", typed, calls=True)


def instructor(url, model):
    from instructor import from_openai
    from openai import OpenAI

    client = from_openai(OpenAI(base_url=url, api_key=KEY))
    messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": STATEMENT}]

    def whole():
        return client.create(model=model, messages=messages, response_model=Weather)

    def streamed():
        return [*client.create_partial(model=model, messages=messages, response_model=Weather)][-1]

    return until_right("whole", whole, calls=False) + until_right("partial", streamed, calls=False)


def langchain(url, model):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    chat = ChatOpenAI(model=model, base_url=url, api_key=KEY)
    agent = create_agent(chat, [get_temperature], system_prompt=INSTRUCTIONS)
    asked = {"messages": [("user", QUESTION)]}

    def whole():
        return agent.invoke(asked)["messages"][-1].content

    def streamed():
        chunks = agent.stream(asked, stream_mode="messages")
        return "".join(chunk.content for chunk, _ in chunks if chunk.type != "tool")

    def typed():
        messages = [("system", INSTRUCTIONS), ("user", STATEMENT)]
        return chat.with_structured_output(Weather).invoke(messages)

    return (
        until_right("tool", whole, calls=True)
        + until_right("tool, streamed", streamed, calls=True)
        + until_right("typed output", typed, calls=False)
    )
