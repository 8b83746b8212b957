"""The agent of `lookup.py`, written as a LangGraph graph, whose model speaks chat completions.

It needs `pip install langgraph langchain-openai`, and is run in the same way as `lookup.py`.
"""

import json
import os
import sys

from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.errors import GraphRecursionError
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langsmith import tracing_context

RULES = "Look the person up. If they live with someone, look that person up too. Then answer with the city."
MAX_TURNS = 3


def called(id, tool, result, **arguments):
    return [
        AIMessage("", tool_calls=[{"id": id, "name": tool, "args": arguments}]),
        ToolMessage(result, tool_call_id=id),
    ]


def example():
    """New messages for each run, since the graph writes ids into them."""
    return [
        HumanMessage("Where does Ada live?"),
        *called("example01", "lookup", "Ada lives with Tom.", name="Ada"),
        *called("example02", "lookup", "Tom lives in Oslo.", name="Tom"),
        *called("example03", "answer", "Noted.", city="Oslo"),
    ]


def solve(question, base_url=None, api_key=None, *, records):
    """The records that were read, one a line, and then the answer."""
    read = []
    answers = []

    @tool
    def lookup(name: str) -> str:
        """Read a person's record."""
        record = records.get(name.strip().capitalize())
        if record is None:
            return f"No record of {name}."
        read.append(record)
        return record

    @tool
    def answer(city: str) -> str:
        """Give the final answer."""
        answers.append(city)
        return "Noted."

    server = {"base_url": base_url, "api_key": api_key} if base_url else {}
    model = ChatOpenAI(model="gpt-4o-mini", **server).bind_tools([lookup, answer])

    graph = StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_node("tools", ToolNode([lookup, answer]))
    graph.add_edge(START, "model")
    graph.add_conditional_edges("model", tools_condition)
    graph.add_conditional_edges("tools", lambda state: END if answers else "model")

    messages = [SystemMessage(RULES), *example(), HumanMessage(question)]
    try:
        with tracing_context(enabled=False):  # whatever LANGSMITH_TRACING says
            state = graph.compile().invoke({"messages": messages}, {"recursion_limit": 2 * MAX_TURNS})
        last_words = state["messages"][-1].text
    except GraphRecursionError:
        last_words = "unknown"
    city = answers[0] if answers else last_words
    return "\n".join([*read, " ".join(["Answer:", *city.split()])])


if __name__ == "__main__":
    print(solve(sys.stdin.read().strip(), **json.loads(os.environ["AGENTGYM_FIELDS"])))
